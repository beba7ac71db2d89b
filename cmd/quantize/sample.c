/* The options that choose a calibration's tokens, and --save-sample. */
#include "quantize/sample.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/corpus.h"

static struct {
    const char *text;
    int32_t n_chunks, length, seed;
    float share;
} given = {.share = 1.0f / 3};

static struct {
    QuernVocab *vocab;
    Chunks chunks;
    OutputFile *file;
} work;

/* Its value is known by its address, so that an empty TEXT is still a missing file. */
static char bare_calibrate[] = "--calibrate=";

static bool has_text(void) {
    return given.text && given.text != strchr(bare_calibrate, '\0');
}

const Option sample_options[] = {
    {.names = "--calibrate",
     .value = "[TEXT]",
     OPT_STRING(&given.text),
     .complete = COMPLETE_FILE,
     .help = "run the model on a sample that it writes, and on this text file if one is given, and "
             "round its weights to keep its outputs"},
    {.names = "--text-share",
     .value = "X",
     OPT_FLOAT(&given.share, 0, 1),
     .help = "the share of the chunks that TEXT gives; 1 takes it alone (default: a third)"},
    {.names = "-s --seed",
     .value = "N",
     OPT_INT(&given.seed, 0, INT32_MAX),
     .initial = "0",
     .help = "the seed of the sample"},
    {.names = "--save-sample",
     .value = "FILE",
     OPT_STRING(&flags.sample_out),
     .complete = COMPLETE_FILE,
     .help = "write all the chunks as text, with control tokens spelled out; also in a dry run"},
    {.names = "--chunks",
     .value = "N",
     OPT_INT(&given.n_chunks, 2, 1 << 20),
     .help = "the most chunks, of the sample and TEXT together (default: 16,384 tokens' worth)"},
    {.names = "-c --ctx-size",
     .value = "N",
     OPT_INT(&given.length, 16, MAX_PASS_ROWS),
     .initial = "512",
     .help = "tokens in a chunk"},
    {0},
};

static bool starts_as_gguf(const char *path) {
    char magic[4];
    FILE *file = fopen(path, "rb");
    if (!file) return false;
    const bool matches = fread(magic, sizeof(magic), 1, file) && !memcmp(magic, "GGUF", 4);
    fclose(file);
    return matches;
}

/* The count of operands cannot tell, since OUT and THREADS may be left out too. */
static bool is_text(const char *word) {
    struct stat info;
    char config[PATH_MAX];
    /* Even a damaged model is no text, or OUT would be taken for IN. */
    if (text_ends(text_of(word), TEXT(".gguf"))) return false;
    if (stat(word, &info)) {
        const bool is_option = word[0] == '-' && word[1];
        return !is_option && !is_type(word);
    }
    if (S_ISDIR(info.st_mode))
        return qn_path(config, NULL, "%s/config.json", word) || stat(config, &info);
    return !S_ISREG(info.st_mode) || !starts_as_gguf(word);
}

void mark_bare_calibrate(int argc, char **argv) {
    for (int i = 1; i < argc && strcmp(argv[i], "--") != 0; i++)
        if (!strcmp(argv[i], "--calibrate") && (i + 1 == argc || !is_text(argv[i + 1])))
            argv[i] = bare_calibrate;
}

QuernStatus check_sample_flags(QuernError *err) {
    if (option_given("--text-share") && !has_text())
        return FAIL(err, QUERN_ERR_ARGUMENT, "--text-share: needs --calibrate TEXT");
    if (given.share == 0)
        return FAIL(err, QUERN_ERR_ARGUMENT, "--text-share: for none of TEXT, leave it out");
    if (given.share == 1 && option_given("--seed"))
        return FAIL(err, QUERN_ERR_ARGUMENT, "--seed: with --text-share 1 there is no sample");
    return QUERN_OK;
}

QuernStatus check_text_exists(const QuantizeJob *job, QuernError *err) {
    if (!has_text() || !strcmp(given.text, "-") || !access(job->input, F_OK)) return QUERN_OK;
    return access(given.text, F_OK) ? FAIL_ERRNO(err, "%s", given.text) : QUERN_OK;
}

static QuernStatus refuse_sample(const QuantizeJob *job, QuernError *err) {
    qn_error_set(err, QUERN_ERR_ARGUMENT, "%s: does not predict text, so it cannot write a sample",
                 job->input);
    qn_error_hint(err, "give --calibrate TEXT, without --text-share or --seed");
    return QUERN_ERR_ARGUMENT;
}

static QuernStatus read_text(QuantizeJob *job, const ChunkParams *params, QuernError *err) {
    Corpus corpus;
    TRY(corpus_read(&corpus, given.text, err));
    *new_input(job) = corpus.id;
    const QuernStatus status = qn_chunks_cut(
        &work.chunks, work.vocab, (Text){corpus.text, corpus.size}, corpus.name, params, err);
    free(corpus.text);
    /* A text that is too short is no mistake in the command. */
    if (status != QUERN_ERR_ARGUMENT) return status;
    err->status = QUERN_ERR_FORMAT;
    return QUERN_ERR_FORMAT;
}

QuernStatus open_sample(QuantizeJob *job, CalibrationParams *p, QuernError *err) {
    ChunkLimits limits;
    TRY(qn_chunk_limits(job->source, &limits, err));
    if (given.length > limits.longest && option_given("--ctx-size"))
        return FAIL(err, QUERN_ERR_ARGUMENT, "--ctx-size: the model takes at most %d tokens",
                    limits.longest);
    const bool asks_for_sample =
        !has_text() || option_given("--seed") || (option_given("--text-share") && given.share < 1);
    if (asks_for_sample && !limits.can_write) return refuse_sample(job, err);
    TRY(open_model_vocab(&work.vocab, job->input, err));
    p->vocab = work.vocab;
    p->seed = given.seed;
    p->length = MIN(given.length, limits.longest);
    const int usual_chunks = MAX(limits.usual_tokens / p->length, 2);
    p->n_chunks = given.n_chunks ? given.n_chunks : usual_chunks;
    if (!has_text()) return QUERN_OK;

    const bool is_alone = given.share == 1 || !limits.can_write;
    TRY(read_text(job, &(ChunkParams){.length = p->length, .minimum = is_alone ? 2 : 1}, err));
    const int n_there = work.chunks.count;
    /* A large --chunks asks for all of the text, and not for a sample without end. */
    const double enough = MAX(n_there / (double)given.share, usual_chunks);
    p->n_chunks = (int)lround(MIN(p->n_chunks, is_alone ? n_there : enough));
    p->text = &work.chunks;
    p->n_text_chunks =
        is_alone ? p->n_chunks : MIN(qn_text_chunks(p->n_chunks, given.share), n_there);
    const int n_former = given.n_chunks ? given.n_chunks : MAX(limits.former_tokens / p->length, 2);
    if (!asks_for_sample) p->n_former_chunks = MIN(n_former, n_there);
    return QUERN_OK;
}

static QuernStatus refuse_place(const char *other, const char *role, QuernError *err) {
    if (!other || !same_place(flags.sample_out, other)) return QUERN_OK;
    return FAIL(err, QUERN_ERR_ARGUMENT, "--save-sample: %s is %s too", flags.sample_out, role);
}

QuernStatus open_sample_file(const QuantizeJob *job, const char *state, QuernError *err) {
    if (!flags.sample_out) return QUERN_OK;
    TRY(refuse_place(state, "the state", err));
    EACH_RUNG(rung, job) {
        if (job->checks_output) TRY(refuse_place(rung->output, "OUT", err));
        if (flags.recipe_out) TRY(refuse_place(rung->recipe_path, "--save-recipe's file", err));
    }
    return open_model_output(&work.file, flags.sample_out, job->source, job->inputs, job->n_inputs,
                             err);
}

QuernStatus save_sample(const Calibration *calibration, QuernError *err) {
    if (!work.file) return QUERN_OK;
    TRY(qn_calibration_save_text(calibration, work.file, err));
    TRY(qn_output_commit(work.file, err));
    qn_output_close(work.file);
    work.file = NULL;
    return QUERN_OK;
}

const char *sample_name(void) {
    return has_text() ? given.text : "the sample";
}

void close_sample(void) {
    qn_output_close(work.file);
    qn_chunks_free(&work.chunks);
    quern_vocab_close(work.vocab);
}
