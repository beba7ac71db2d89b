/* From flags to a context that is ready for the prompt. Cheap checks come before the model loads.
 */
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/output.h"
#include "cli/escape.h"
#include "common/generation.h"
#include "common/outputs.h"
#include "common/vision.h"
#include "model/embedding.h"
#include "run/context.h"

static const GenerationFlags *const flags = &generation_flags;

static bool is_dash(const char *path) {
    return path && strcmp(path, "-") == 0;
}

static bool reads_stdin(void) {
    if (flags->prompts_file) return is_dash(flags->prompts_file);
    if (flags->prompt_file) return is_dash(flags->prompt_file);
    return !flags->prompt && !flags->prompt_ids;
}

int generation_stdin_readers(void) {
    int n_pictures = 0;
    for (size_t i = 0; i < flags->images.count; i++) n_pictures += is_dash(flags->images.items[i]);
    return n_pictures + reads_stdin() + is_dash(flags->grammar_file) + is_dash(flags->schema_file) +
           is_dash(flags->system_file) + is_dash(flags->template_file);
}

int check_shift_and_constraint(bool ignore_eos) {
    const int n_constraints =
        !!flags->grammar + !!flags->grammar_file + !!flags->schema + !!flags->schema_file;
    if (n_constraints > 1)
        return report_usage("--grammar, --grammar-file, -j and -jf: give only one of them");
    if (n_constraints && ignore_eos)
        return report_usage("--ignore-eos: conflicts with a grammar, which says where text ends");
    if (flags->keep && !flags->shift) report_warning("--keep: no effect without --context-shift");
    return EXIT_OK;
}

static int check_context_usage(void) {
    if (flags->shift && flags->prompts_file) /* a variable may have asked for it */
        return report_usage("--context-shift: does not go with --prompts");
    if (flags->display_prompt && (cli.json || is_dash(flags->logits_file)))
        return report_usage("--display-prompt: conflicts with --json and with --logits -");
    if ((flags->cache_all || flags->cache_read_only) && !flags->cache_file)
        report_warning("--prompt-cache-%s: no effect without --prompt-cache",
                       flags->cache_all ? "all" : "ro");
    return EXIT_OK;
}

static int check_usage(Generator *g) {
    generation_flags.binary_prompt = option_given("--binary-file");
    if (flags->prompt_ids && (flags->prompt || flags->prompt_file))
        return report_usage("--prompt-ids and -p or -f: give only one of them");
    if (flags->binary_prompt && option_given("--file"))
        return report_usage("-f and -bf: give only one of them");
    if (flags->prompt_ids && flags->images.count)
        return report_usage("--prompt-ids and --image: a picture needs a prompt of text");
    if (check_context_usage() || check_vision_usage()) return EXIT_USAGE;
    if (check_shift_and_constraint(flags->ignore_eos)) return EXIT_USAGE;
    if (generation_stdin_readers() > 1)
        return report_usage("-: standard input can hold only one of the prompt and the files");
    if (generator_check_chat(g)) return EXIT_USAGE;
    if (is_dash(flags->logits_file) && (flags->predict || cli.json))
        return report_usage("--logits -: needs standard output to itself, so -n 0 and no --json");
    for (size_t i = 0; i < flags->stops.count; i++)
        if (!*flags->stops.items[i]) return report_usage("--stop: the text is empty");
    if (!flags->prompt_ids) return EXIT_OK;

    QuernError err;
    size_t count;
    const QuernStatus status = parse_ids(flags->prompt_ids, &g->prompt.ids, &count, &err);
    g->prompt.length = (int32_t)count;
    return status ? report_usage("--prompt-ids: %s", err.message) : EXIT_OK;
}

QuernStatus generation_copy_text(Bytes *copy, const char *text, QuernError *err) {
    *copy = (Bytes){strdup(text), strlen(text)};
    if (!copy->bytes) return FAIL_MEMORY(err);
    if (flags->escape) copy->size = unescape(copy->bytes, copy->size);
    return QUERN_OK;
}

static QuernStatus read_stops(Generator *g, QuernError *err) {
    g->stops = calloc(flags->stops.count + 1, sizeof(*g->stops));
    if (!g->stops) return FAIL_MEMORY(err);
    for (size_t i = 0; i < flags->stops.count; i++) {
        Bytes stop;
        TRY(generation_copy_text(&stop, flags->stops.items[i], err));
        g->stops[g->n_stops++] = (Text){stop.bytes, stop.size};
    }
    return QUERN_OK;
}

QuernStatus generator_protect(Generator *g, const FileId *files, size_t n_files, QuernError *err) {
    FileId *inputs = realloc(g->inputs, (g->n_inputs + n_files + 1) * sizeof(*inputs));
    if (!inputs) return FAIL_MEMORY(err);
    g->inputs = inputs;
    for (size_t i = 0; i < n_files; i++) inputs[g->n_inputs++] = files[i];
    return QUERN_OK;
}

static QuernStatus read_and_close(Generator *g, ReadWhole *reader, TextInput *input, size_t limit,
                                  Bytes *text, QuernError *err) {
    QuernStatus status = generator_protect(g, &input->id, 1, err);
    if (!status) status = reader(input, limit, &text->bytes, &text->size, err);
    input_close(input);
    return status;
}

QuernStatus generator_read_file(Generator *g, ReadWhole *reader, const char *path, size_t limit,
                                Bytes *text, QuernError *err) {
    TextInput input;
    TRY(input_open(&input, path, err));
    return read_and_close(g, reader, &input, limit, text, err);
}

static QuernStatus prepend(Bytes *text, const char *start, QuernError *err) {
    Bytes joined;
    TRY(generation_copy_text(&joined, start, err));
    char *bytes = realloc(joined.bytes, joined.size + text->size + 1);
    if (!bytes) {
        free(joined.bytes);
        return FAIL_MEMORY(err);
    }
    memcpy(bytes + joined.size, text->bytes, text->size + 1);
    free(text->bytes);
    *text = (Bytes){bytes, joined.size + text->size};
    return QUERN_OK;
}

static QuernStatus read_prompt(Generator *g, QuernError *err) {
    Bytes *text = &g->prompt_text;
    if (flags->prompt && !flags->prompt_file) return generation_copy_text(text, flags->prompt, err);
    const char *path = flags->prompt_file ? flags->prompt_file : "-";
    TextInput input;
    TRY((flags->binary_prompt ? input_open_raw : input_open)(&input, path, err));
    TRY(read_and_close(g, input_read_text, &input, MAX_PROMPT_BYTES, text, err));
    if (flags->escape) text->size = unescape(text->bytes, text->size);
    return flags->prompt ? prepend(text, flags->prompt, err) : QUERN_OK;
}

static QuernStatus tokenize_prompt(Generator *g, const char *path, QuernError *err) {
    TRY(open_model_vocab(&g->vocab, path, err));
    TRY(generator_open_chat(g, err));
    TRY(generator_read_pictures(g, err));
    if (flags->prompts_file) return QUERN_OK;
    if (g->converses) return reads_stdin() ? QUERN_OK : read_prompt(g, err);
    TRY(read_prompt(g, err));
    if (flags->chat) return generator_ask(g, err);
    if (flags->images.count)
        return qn_layout_text(&g->tower.layout, (Text){g->prompt_text.bytes, g->prompt_text.size},
                              QUERN_ADD_SPECIAL, pictures_in(&g->pictures), 0, &g->prompt, err);
    size_t count;
    TRY(quern_tokenize(g->vocab, g->prompt_text.bytes, g->prompt_text.size,
                       QUERN_ADD_SPECIAL | QUERN_PARSE_SPECIAL, &g->prompt.ids, &count, err));
    g->prompt.length = (int32_t)MIN(count, INT32_MAX);
    return QUERN_OK;
}

/* Ids need no vocabulary, though text is better than none. */
static QuernStatus try_vocab(Generator *g, const char *path, QuernError *err) {
    const QuernStatus status = open_model_vocab(&g->vocab, path, err);
    if (!status) return QUERN_OK;
    g->vocab = NULL;
    if (status == QUERN_ERR_MEMORY || flags->stops.count || g->constraint.bytes) return status;
    report_note("%s; the result is ids, not text", err->message);
    return QUERN_OK;
}

QuernStatus generator_protect_model(Generator *g, const Source *source, QuernError *err) {
    if (!flags->logits_file) return QUERN_OK; /* the only output, and this walks a folder */
    Buffer ids = {0};
    add_model_files(&ids, source);
    FileId tower; /* which is opened only for a picture */
    if (named_tower() && qn_file_id(&tower, named_tower())) buffer_add(&ids, &tower, sizeof(tower));
    const QuernStatus status =
        ids.failed ? FAIL_MEMORY(err)
                   : generator_protect(g, (FileId *)ids.data, BUFFER_COUNT(ids, FileId), err);
    free(ids.data);
    return status;
}

static QuernStatus read_inputs(Generator *g, QuernError *err) {
    TRY(read_stops(g, err));
    TRY(generator_read_constraint(g, err));
    TRY(open_model_source(&g->source, g->path, err));
    TRY(qn_source_need_decoder(g->source, err));
    if (flags->predict) TRY(take_sampling_defaults(g->source, err));
    warn_of_idle_samplers();
    if (flags->prompt_ids)
        TRY(try_vocab(g, g->path, err));
    else
        TRY(tokenize_prompt(g, g->path, err));
    TRY(prompt_cache_open(g, err));
    if (!g->converses && !flags->prompts_file) TRY(qn_prompt_check_not_empty(g->prompt, err));
    if (g->constraint.bytes) TRY(generator_compile_constraint(g, err));
    return generator_protect_model(g, g->source, err);
}

static Sampling sampling_from_flags(const Generator *g) {
    Sampling sampling = flag_sampling(g->vocab);
    sampling.ignore_eos = flags->ignore_eos;
    return sampling;
}

static Text spell_for_chat(const void *chat, int32_t id) {
    return qn_chat_token_text(chat, id);
}

/* A conversation's answer goes back through the template, which adds the control tokens itself. */
GenerationParams generator_params(const Generator *g) {
    const bool special = flags->special && !g->converses;
    return (GenerationParams){.n_predict = flags->predict,
                              .sampling = sampling_from_flags(g),
                              .grammar = g->grammar,
                              .stops = g->stops,
                              .n_stops = g->n_stops,
                              .spell = g->chat && !special ? spell_for_chat : NULL,
                              .spell_arg = g->chat,
                              .special = special,
                              .shift = g->shift};
}

QuernStatus generator_restart(Generator *g, QuernError *err) {
    const int32_t vocab_size = quern_model_vocab_size(g->model);
    TRY(qn_prompt_start_answer(&g->prompt, qn_model_graph(g->model), err));
    const QuernStatus status = qn_prompt_check(g->prompt, vocab_size, g->length, err);
    const bool varies = g->prompt.n_spans && tiles_vary(g->tower.info.tiling.rule);
    if (status == QUERN_ERR_FULL && g->prompt.length <= quern_model_context_length(g->model))
        qn_error_hint(err, "raise -c%s", varies ? ", or lower --image-max-tokens" : "");
    else if (status == QUERN_ERR_FULL && varies)
        qn_error_hint(err, "--image-max-tokens makes pictures shorter");
    TRY(status);

    const GenerationParams params = generator_params(g);
    qn_generation_free(&g->gen);
    TRY(qn_generation_init(&g->gen, g->prompt, &params, vocab_size, g->length, err));
    return qn_generation_start(&g->gen, err);
}

/* The most tokens that the run can come to. */
static int32_t usable_length(const Generator *g) {
    return g->converses ? g->length : g->gen.max_length;
}

/* Makes the context, and the generation unless that has to wait for a first message. Without -c the
 * context is only as long as the run can use of `length`. */
static QuernStatus make_context(Generator *g, int32_t length, QuernError *err) {
    g->length = length;
    if (!g->converses) TRY(generator_restart(g, err));
    if (g->default_length) g->engine.context.length = usable_length(g);
    return quern_context_new(&g->ctx, g->model, &g->engine.context, err);
}

int generator_open(Generator *g) {
    *g = (Generator){.engine = engine_flags()};
    g->default_length = !g->engine.context.length;
    int status = check_usage(g);
    if (!status) status = find_model(&g->path, false);
    if (status) return status;
    g->shift = (ContextShift){.on = flags->shift && flags->predict != PREDICT_TO_FULL,
                              .n_keep = flags->keep,
                              .keeps_output = cli.json || g->converses};
    QuernError err;
    return read_inputs(g, &err) ? report_error(&err) : EXIT_OK;
}

QuernStatus generator_load(Generator *g, QuernError *err) {
    TRY(prompt_cache_claim(g, err));
    if (flags->logits_file)
        TRY(qn_output_open(&g->logits_file, flags->logits_file, g->inputs, g->n_inputs, err));
    Source *source = g->source;
    g->source = NULL;
    QuernContextParams expected = g->engine.context;
    if (!expected.length && flags->predict >= 0 && !g->converses)
        expected.length = (int32_t)MIN((int64_t)g->prompt.length + flags->predict, MAX_CONTEXT);
    TRY(load_model(&g->model, source, g->engine.model, &expected, err));
    const Graph *graph = qn_model_graph(g->model);
    TRY(qn_generation_check_shift(&g->shift, graph, err));
    if (g->converses && has_entry(graph, ENTRY_ENCODER))
        return FAIL(err, QUERN_ERR_UNSUPPORTED,
                    "conversation: an encoder-decoder answers each prompt by itself");
    TRY(choose_seed(err));
    generator_allow_pictures(g);

    Capacity capacity; /* a model with learned positions may allow fewer than -c */
    TRY(qn_capacity_for(&capacity, g->model, &g->engine.context, err));
    TRY(make_context(g, capacity.positions, err));
    const int32_t trained = quern_model_context_length(g->model);
    if (usable_length(g) > trained)
        report_warning("-c %d: the model was made for %d tokens", g->length, trained);
    if (!g->converses) return QUERN_OK;
    const Sampling sampling = sampling_from_flags(g);
    return qn_generation_check_sampling(&sampling, quern_model_vocab_size(g->model), err);
}

/* The target's context is made before the draft model loads, so that on a GPU the draft model gets
 * only the memory that is left. That is why it may have to be made again here. */
QuernStatus generator_leave_room(Generator *g, const QuernModel *draft, QuernError *err) {
    if (!g->default_length) return QUERN_OK;
    QuernContextParams params = g->engine.context;
    params.length = 0;
    Capacity capacity;
    TRY(qn_capacity_beside(&capacity, g->model, draft, &params, err));
    if (capacity.positions >= usable_length(g)) return QUERN_OK;
    quern_context_free(g->ctx);
    g->ctx = NULL;
    return make_context(g, capacity.positions, err);
}

void generator_close(Generator *g) {
    json_decref(g->extra);
    qn_output_close(g->logits_file);
    for (size_t i = 0; i < g->n_stops; i++) free((char *)g->stops[i].data);
    free(g->stops);
    free(g->prompt_text.bytes);
    free(g->constraint.bytes);
    free(g->inputs);
    qn_prompt_free(&g->prompt);
    qn_generation_free(&g->gen);
    qn_grammar_free(g->grammar);
    qn_lexicon_free(g->lexicon);
    generator_close_chat(g);
    qn_batch_free(&g->batch);
    generator_unload_tower(g);
    qn_source_close(g->tower.source);
    pictures_keep(&g->pictures, 0);
    quern_context_free(g->ctx);
    quern_vocab_close(g->vocab);
    quern_model_close(g->model);
    qn_source_close(g->source);
}
