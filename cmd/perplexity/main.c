/* quern-perplexity: how well models predict a text, and how far they are from a base. */
#include <float.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/output.h"
#include "common/input.h"
#include "common/outputs.h"
#include "job.h"
#include "run/context.h"

enum { DEFAULT_CONTEXT = 512, STRIDED_CONTEXT_UNIT = 256 };

static PerplexityJob job;
static StringList paths, repos;
static bool kl_asked;
static const char *raw_text;
static int32_t format, running;
static float max_divergence = -1;

static struct {
    const char *flag, *count_flag;
    bool asked;
    int32_t n_tasks;
} benchmarks[] = {
    [TASKS_HELLASWAG] = {.flag = "--hellaswag", .count_flag = "--hellaswag-tasks"},
    [TASKS_WINOGRANDE] = {.flag = "--winogrande", .count_flag = "--winogrande-tasks"},
    [TASKS_MULTIPLE_CHOICE] = {.flag = "--multiple-choice",
                               .count_flag = "--multiple-choice-tasks"},
};
static bool has_tasks;

static const Option options[] = {
    {.names = "-m --model",
     .value = "PATH",
     OPT_LIST(&paths),
     .complete = COMPLETE_GGUF,
     .help = "a GGUF file or checkpoint folder to score; may be repeated"},
    {.names = "-hf -hfr --hf-repo",
     .value = "REPO[:TYPE]",
     OPT_LIST(&repos),
     .help = "fetch a model to score from the Hugging Face hub; may be repeated"},
    {.group = model_options},
    {.names = "-f --file",
     .value = "FILE",
     OPT_STRING(&job.text),
     .complete = COMPLETE_FILE,
     .help = "the text, plain or gzipped, or - for standard input"},
    {.names = "-bf --binary-file",
     .value = "FILE",
     OPT_STRING(&raw_text),
     .complete = COMPLETE_FILE,
     .help = "the same, but a final newline stays; for --multiple-choice"},
    {.names = "-c --ctx-size",
     .value = "N",
     OPT_INT(&job.context, 3, INT32_MAX),
     .help = "tokens in a chunk (default: 512, or that of the logits file)"},
    {.names = "--chunks",
     .value = "N",
     OPT_INT(&job.max_chunks, -1, INT32_MAX),
     .initial = "-1",
     .help = "the most chunks to score; -1 for all"},
    {.names = "--ppl-stride",
     .value = "N",
     OPT_INT(&job.stride, 0, MAX_CONTEXT),
     .help = "start a chunk every N tokens, and score the last N of each"},
    {.names = "--ppl-output-type",
     .value = "N",
     OPT_INDEX(&running, CHOICES("0", "1")),
     .help = "print the perplexity after each chunk: 0 as a list, 1 as rows"},

    {.heading = "Tasks"},
    {.names = "--hellaswag",
     OPT_SET(&benchmarks[TASKS_HELLASWAG].asked),
     .help = "score the file's HellaSwag tasks"},
    {.names = "--hellaswag-tasks",
     .value = "N",
     OPT_INT(&benchmarks[TASKS_HELLASWAG].n_tasks, -1, INT32_MAX),
     .initial = "400",
     .help = "how many to draw; 0 for all"},
    {.names = "--winogrande",
     OPT_SET(&benchmarks[TASKS_WINOGRANDE].asked),
     .help = "score the file's Winogrande tasks"},
    {.names = "--winogrande-tasks",
     .value = "N",
     OPT_INT(&benchmarks[TASKS_WINOGRANDE].n_tasks, -1, INT32_MAX),
     .initial = "0",
     .help = "how many to draw; 0 for all"},
    {.names = "--multiple-choice",
     OPT_SET(&benchmarks[TASKS_MULTIPLE_CHOICE].asked),
     .help = "score the file's multiple-choice tasks"},
    {.names = "--multiple-choice-tasks",
     .value = "N",
     OPT_INT(&benchmarks[TASKS_MULTIPLE_CHOICE].n_tasks, -1, INT32_MAX),
     .initial = "0",
     .help = "how many to draw; 0 for all"},
    {.names = "-np --parallel",
     .value = "N",
     OPT_INT(&job.sequences, -1, MAX_SEQUENCES),
     .help = "answers to run at once (default: 32, or as many as a task has)"},

    {.heading = "Divergence"},
    {.names = "--base",
     .value = "PATH",
     OPT_STRING(&job.base),
     .complete = COMPLETE_GGUF,
     .help = "compare with this model, run alongside"},
    {.names = "--kl-divergence-base",
     .value = "FILE",
     OPT_STRING(&job.recorded),
     .complete = COMPLETE_FILE,
     .help = "compare with a logits file, quern's or llama.cpp's; if there is none, and no "
             "--kl-divergence, write it"},
    {.names = "--kl-divergence",
     OPT_SET(&kl_asked),
     .help = "insist on comparing: the logits file is read, whichever flag names it"},
    {.names = "--max-kld",
     .value = "X",
     OPT_FLOAT(&max_divergence, 0, FLT_MAX),
     .help = "exit with 3 if a model's mean divergence is above this"},
    {.names = "--plot",
     .value = "FILE.svg",
     OPT_STRING(&job.plot),
     .complete = COMPLETE_FILE,
     .help = "draw each model's mean divergence against its size"},
    {.names = "--save-all-logits",
     .value = "FILE",
     OPT_STRING(&job.saved),
     .complete = COMPLETE_FILE,
     .help = "write the model's logits file"},
    {.names = "--logits-format",
     .value = "NAME",
     OPT_INDEX(&format, CHOICES("quern", "llama")),
     .initial = "quern",
     .help = "the format to write; llama.cpp reads only its own"},

    {.group = engine_options},
    {0},
};

/* To llama-perplexity the two flags that name a logits file are one, which writes the file unless
 * --kl-divergence is given. Its command lines keep their meaning, short of replacing a file that
 * was named as a base. */
static void settle_logits_files(void) {
    if (job.base || (job.saved && job.recorded)) return;
    if (job.saved && kl_asked) {
        job.recorded = job.saved;
        job.saved = NULL;
    } else if (job.recorded && job.text && job.n_models == 1 && !kl_asked && max_divergence < 0 &&
               !job.plot && strcmp(job.recorded, "-") != 0) {
        if (!access(job.recorded, F_OK)) {
            report_warning("%s: comparing with it; --save-all-logits would replace it",
                           job.recorded);
            return;
        }
        report_note("%s: there is no such file to compare with, so writing it", job.recorded);
        job.saved = job.recorded;
        job.recorded = NULL;
    }
}

static int settle_tasks(void) {
    static const char *const for_text[] = {"--base", "--kl-divergence-base", "--save-all-logits"};
    static const char *const idle[] = {"--chunks", "--ppl-stride", "--ppl-output-type"};
    for (size_t i = 0; i < COUNT(benchmarks); i++) {
        if (!benchmarks[i].asked) {
            if (option_typed(benchmarks[i].count_flag))
                report_warning("%s: no effect without %s", benchmarks[i].count_flag,
                               benchmarks[i].flag);
            continue;
        }
        if (has_tasks)
            return report_usage("%s and %s: give only one of them", benchmarks[job.task_kind].flag,
                                benchmarks[i].flag);
        has_tasks = true;
        job.task_kind = (TaskKind)i;
        job.n_tasks = benchmarks[i].n_tasks;
    }
    if (!has_tasks && option_typed("-np")) report_warning("-np: no effect on running text");
    const char *flag = benchmarks[job.task_kind].flag;
    for (size_t i = 0; has_tasks && i < COUNT(for_text); i++)
        if (option_given(for_text[i]))
            return report_usage("%s: is for running text, not for %s", for_text[i], flag);
    for (size_t i = 0; has_tasks && i < COUNT(idle); i++)
        if (option_typed(idle[i])) report_warning("%s: no effect with %s", idle[i], flag);
    return EXIT_OK;
}

static int settle_chunks(void) {
    if (!job.context && !job.recorded) job.context = DEFAULT_CONTEXT;
    const bool has_lines =
        !cli.json && job.n_models == 1 && !(job.saved && qn_is_stdout(job.saved));
    const bool asked = option_given("--ppl-output-type");
    if (asked && !has_lines)
        return report_usage("--ppl-output-type: needs one model, and standard output to itself");
    job.running = has_lines && (asked || job.stride) ? running : RUNNING_NONE;
    if (!job.stride) return EXIT_OK;

    if (job.saved || job.recorded)
        return report_usage("--ppl-stride: a logits file's chunks do not overlap");
    /* As llama-perplexity lengthens them. */
    const int32_t wanted = MIN(job.context, MAX_CONTEXT) + job.stride / 2;
    job.context = ROUND_UP(wanted, STRIDED_CONTEXT_UNIT);
    if (job.stride < job.context) return EXIT_OK;
    return report_usage("--ppl-stride: %d does not fit in chunks of %d", job.stride, job.context);
}

static bool has_svg_suffix(const char *path) {
    const char *suffix = strrchr(path, '.');
    return suffix && is_one_of(suffix, CHOICES(".svg"));
}

static int check_usage(void) {
    static const char *const for_base[] = {"--kl-divergence", "--max-kld", "--plot"};
    const bool has_base = job.base || job.recorded;
    if (!job.n_models) return report_usage("no model: give -m PATH or -hf REPO");
    if (!job.max_chunks) return report_usage("--chunks: 0 would score nothing");
    if (job.base && job.recorded)
        return report_usage("--base and --kl-divergence-base: give only one of them");
    for (size_t i = 0; !has_base && i < COUNT(for_base); i++)
        if (option_given(for_base[i]))
            return report_usage("%s: needs --base MODEL or --kl-divergence-base FILE", for_base[i]);
    if (job.plot && qn_is_stdout(job.plot))
        return report_usage("--plot: the results need standard output");
    /* "--plot *.gguf" would cost a model. */
    if (job.plot && !names_stream(job.plot) && !has_svg_suffix(job.plot))
        return report_usage("--plot: %s: the picture is SVG, so end its name with .svg", job.plot);
    if (job.plot && job.saved && same_place(job.plot, job.saved))
        return report_usage("--plot and --save-all-logits: both name %s", job.plot);
    if (!job.text && !job.recorded) return report_usage("no text: give -f FILE");
    if (job.text && job.recorded && !strcmp(job.text, "-") && !strcmp(job.recorded, "-"))
        return report_usage("-f and --kl-divergence-base: both need standard input");
    if (!job.saved && option_given("--logits-format"))
        return report_usage("--logits-format: no logits file is being written");
    if (job.saved && job.n_models > 1)
        return report_usage("%s: a logits file holds one model, not %zu", job.saved, job.n_models);
    if (job.saved && engine_flags().context.bf16_inputs)
        return report_usage("--bf16-inputs on: a logits file is a reference, and is never rounded");
    if (job.saved && (cli.json || has_base) && qn_is_stdout(job.saved))
        return report_usage("--save-all-logits: the results need standard output");
    return EXIT_OK;
}

/* A download may take hours, so what else can fail goes first. */
static QuernStatus check_files(QuernError *err) {
    if (job.text) TRY(input_check(job.text, err));
    if (job.recorded) TRY(input_check(job.recorded, err));
    if (job.base && access(job.base, R_OK)) return FAIL_ERRNO(err, "%s", job.base);
    if (job.plot) TRY(check_output(job.plot, err));
    return job.saved ? check_output(job.saved, err) : QUERN_OK;
}

static int score_named(ModelName *models, char **operands) {
    const size_t n_local = job.n_models - repos.count;
    int status = EXIT_OK;
    for (size_t i = 0; i < n_local; i++)
        models[i].label = models[i].path =
            i < paths.count ? paths.items[i] : operands[i - paths.count];
    for (size_t i = 0; i < repos.count && status != EXIT_USAGE; i++) {
        char *path = NULL;
        status = fetch_model_file(&path, repos.items[i], flag_hub_file);
        models[n_local + i] = (ModelName){repos.items[i], path};
    }
    job.models = models;
    if (status != EXIT_USAGE) status = has_tasks ? run_exam(&job) : run_job(&job);
    for (size_t i = n_local; i < job.n_models; i++) free((char *)models[i].path);
    return status;
}

static int run(int n_operands, char **operands) {
    if (flag_hub_file && !repos.count) return report_usage("-hff: needs -hf REPO");
    job.n_models = paths.count + n_operands + repos.count;
    if (raw_text && job.text) return report_usage("-f and -bf: give only one of them");
    job.text_is_raw = raw_text;
    if (raw_text) job.text = raw_text;
    int status = settle_tasks();
    if (status) return status;
    settle_logits_files();
    status = check_usage();
    if (!status && !has_tasks) status = settle_chunks();
    if (status) return status;
    QuernError err;
    if (repos.count && check_files(&err)) return report_error(&err);
    job.saved_format = format;
    job.max_divergence = max_divergence;
    job.engine = engine_flags();

    ModelName *models = calloc(job.n_models, sizeof(*models));
    status = models ? score_named(models, operands) : report_failure("out of memory");
    free(models);
    return status;
}

static const Section sections[] = {
    {"Scoring",
     "The text loses one final newline, is tokenized once, and is cut into chunks of -c tokens; it "
     "must have enough for two. Each chunk runs alone, with BOS in the place of its first token if "
     "the model adds one. The second half of its positions are scored against the tokens that "
     "follow them. This is llama-perplexity's method, so the two programs' figures can be "
     "compared.\n\n"
     "Divergence is the sum of P (ln P - ln Q) over the tokens whose ln P is above -16, where P is "
     "the base's distribution. On the CPU no figure depends on -t, -b or -ub. --bf16-inputs on "
     "does not apply to the base, so its cost can be measured, and is refused where logits are "
     "saved."},
    {"Strides",
     "With --ppl-stride N a chunk has -c plus N / 2 tokens, rounded up to a multiple of 256, and "
     "keeps its own first token, as in llama-perplexity. One model gets the running figures of "
     "--ppl-output-type 0 by default."},
    {"Tasks",
     "A model answers a task with the answer whose tokens have the highest mean log-probability. "
     "The files, the tasks drawn from them, the scores and one model's lines are "
     "llama-perplexity's. A HellaSwag file has six lines for each task: a context, a label from 0 "
     "to 3, and four endings. A Winogrande file is CSV: an id, a sentence with _, two options, and "
     "1 or 2. Multiple choice takes a binary file. -c is how many tokens are in flight, by default "
     "2048, and grows to fit the longest task.\n\n"
     "Several models get a Markdown table. With --json each gets a line, with model, benchmark, "
     "n_tasks, n_correct, accuracy, accuracy_error, interval (Wilson's, at 95%), chance and tasks. "
     "Each task has index (in the file) and choice, both from 0, correct, and logprobs, the "
     "answers' scores."},
    {"Ladders",
     "Against a base, the table also has each model's file size and bits per weight, and --plot "
     "draws mean divergence against file size. Models share a run of the base, as many as fit in "
     "half the free memory. If more remain, the base's logits wait in a temporary file under "
     "TMPDIR, or /var/tmp, and the figures are the same."},
    {"Logits files",
     "A logits file holds a text's tokens and a model's distribution at each scored position, so "
     "that a large base need run only once. It appears whole or not at all. quern's format is "
     "compressed and checksummed; --logits-format llama writes the one that llama-perplexity "
     "reads. "
     "Either is recognized when read, and needs no -f; if -f is given, it must be the same "
     "text.\n\n"
     "A file named by --kl-divergence-base is never overwritten. As in llama-perplexity, that flag "
     "writes the file if one model and -f are given without --kl-divergence or --max-kld, but only "
     "where there is "
     "no such file yet."},
    {"Output",
     "One model gets the closing lines of llama-perplexity, and several get a Markdown table. A "
     "model that cannot be scored is reported, the others still run, and the exit status is 1.\n\n"
     "With --json each model gets a line, with model, model_size (bytes of tensors), file_size (of "
     "all shards), n_params, bpw (bits of tensors per weight), n_ctx, n_chunks, n_scored, ppl "
     "and ppl_error. Against a base it also has base_ppl, ln_ppl_ratio, kld_mean and same_top, "
     "their standard errors (base_ppl_error, ln_ppl_ratio_error, kld_error, same_top_error), "
     "kld_percentiles, ln_ppl_correlation, and delta_p_mean, delta_p_rms and delta_p_percentiles, "
     "the change in the probability of the "
     "text's next token. Shares run from 0 to 1."},
    {0},
};

static const Example examples[] = {
    {"Score one model.", "quern-perplexity -m model.gguf -f wiki.test.raw"},
    {"Rank quantized files by their divergence from the original.",
     "quern-perplexity --base f16.gguf -f wiki.test.raw --chunks 20 --plot ladder.svg q*.gguf"},
    {"Run a large base once.",
     "quern-perplexity -m f16.gguf -f wiki.test.raw --save-all-logits base.logits"},
    {"Fail if a file is too far from it.",
     "quern-perplexity -m q4.gguf --kl-divergence-base base.logits --max-kld 0.05"},
    {0},
};

static const Tool tool = {
    .name = "perplexity",
    .summary = "measure perplexity, KL divergence and accuracy on tasks",
    .usage = "[options] -m MODEL -f TEXT\n[options] -f TEXT --base MODEL MODEL...\n"
             "[options] --kl-divergence-base FILE MODEL...\n"
             "[options] --hellaswag|--winogrande|--multiple-choice -f TASKS MODEL...",
    .description = "Measures how well models predict a text, and how far their predictions are "
                   "from those of a base: a model run alongside, or a file of saved logits. Memory "
                   "does not grow with context times vocabulary.",
    .sections = sections,
    .examples = examples,
    .options = options,
    .max_operands = ANY_NUMBER,
    .operand_files = COMPLETE_GGUF,
    .run = run,
};

int main(int argc, char **argv) {
    return tool_main(&tool, argc, argv);
}
