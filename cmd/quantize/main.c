#include <ctype.h>
#include <float.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <sys/stat.h>

#include "base/pool.h"
#include "common/flags.h"
#include "common/json_out.h"
#include "model/export.h"
#include "model/recipe.h"

static Recipe recipe;
static TypeOverride *overrides;
static Gguf new_keys;
static bool allow_requantize, keep_split, dry_run;

static const char *const type_names[] = {"f32",  "f16",  "bf16", "q8_0", "q6_K", "q5_K",
                                         "q5_1", "q5_0", "q4_K", "q4_1", "q4_0", NULL};
#define PRESETS                                                                                    \
    "Q8_0, Q6_K, Q5_K_M, Q5_K_S, Q5_1, Q5_0, Q4_K_M, Q4_K_S, Q4_1, Q4_0, F32, F16, BF16 or COPY"

/* Option values */

static QuernStatus take_type(void *target, const char *name, QuernError *err) {
    const WeightType *type = qn_type_named(name);
    if (type && !type->encode)
        return FAIL(err, QUERN_ERR_ARGUMENT, "quern reads %s but cannot write it", type->name);
    if (!type) return FAIL(err, QUERN_ERR_ARGUMENT, "there is no type '%.200s'", name);
    *(const WeightType **)target = type;
    return QUERN_OK;
}

static QuernStatus take_override(void *target, const char *text, QuernError *err) {
    (void)target;
    const char *equals = strrchr(text, '=');
    if (!equals || equals == text)
        return FAIL(err, QUERN_ERR_ARGUMENT, "'%.200s' is not REGEX=TYPE", text);
    TypeOverride override;
    TRY(take_type(&override.type, equals + 1, err));
    TypeOverride *grown = reallocarray(overrides, recipe.n_overrides + 1, sizeof(override));
    if (!grown) return FAIL_MEMORY(err);
    recipe.overrides = overrides = grown;
    override.pattern = strndup(text, equals - text);
    if (!override.pattern) return FAIL_MEMORY(err);
    overrides[recipe.n_overrides++] = override;
    return QUERN_OK;
}

/* llama.cpp reads most integers as u32, so that is the type wherever the value fits. */
static QuernStatus set_integer(const char *name, const char *text, QuernError *err) {
    int64_t wide;
    TRY(parse_integer(text, INT64_MIN, INT64_MAX, &wide, err));
    if (wide >= 0 && wide <= UINT32_MAX) return qn_gguf_set_u32(&new_keys, name, wide, err);
    const int32_t narrow = (int32_t)wide;
    if (narrow == wide)
        return qn_gguf_set(&new_keys, (GgufKey){name, GGUF_I32, false, 1, &narrow}, err);
    return qn_gguf_set(&new_keys, (GgufKey){name, GGUF_I64, false, 1, &wide}, err);
}

static QuernStatus set_key(const char *name, const char *typed, QuernError *err) {
    double real;
    int32_t truth;
    if (!strncmp(name, "split.", 6))
        return FAIL(err, QUERN_ERR_ARGUMENT, "%.200s follows from how the file is split", name);
    if (!strncmp(typed, "str:", 4)) return qn_gguf_set_string(&new_keys, name, typed + 4, err);
    if (!strncmp(typed, "int:", 4)) return set_integer(name, typed + 4, err);
    if (!strncmp(typed, "float:", 6)) {
        TRY(parse_real(typed + 6, -FLT_MAX, FLT_MAX, &real, err));
        return qn_gguf_set_f32(&new_keys, name, (float)real, err);
    }
    if (!strncmp(typed, "bool:", 5)) {
        TRY(parse_choice(typed + 5, CHOICES("false", "true"), &truth, err));
        return qn_gguf_set_bool(&new_keys, name, truth, err);
    }
    return FAIL(err, QUERN_ERR_ARGUMENT,
                "'%.200s' does not start with int:, float:, bool: or str:", typed);
}

static QuernStatus take_key(void *target, const char *text, QuernError *err) {
    (void)target;
    const char *equals = strchr(text, '=');
    if (!equals || equals == text)
        return FAIL(err, QUERN_ERR_ARGUMENT, "'%.200s' is not KEY=TYPE:VALUE", text);
    char *name = strndup(text, equals - text);
    const QuernStatus status = name ? set_key(name, equals + 1, err) : FAIL_MEMORY(err);
    free(name);
    return status;
}

/* Operands */

typedef struct Job {
    const char *input, *output;
    char default_output[PATH_MAX];
    Source *source;
    const Gguf *model;
    const WeightType **types, **wanted;
    size_t size; /* of the output */
} Job;

static const char *preset_name(void) {
    return recipe.preset ? recipe.preset->name : "COPY";
}

static QuernStatus take_preset(const char *name, QuernError *err) {
    if (!strcasecmp(name, "COPY")) return QUERN_OK;
    recipe.preset = qn_preset_named(name);
    if (recipe.preset && (dry_run || qn_type(recipe.preset->base)->encode)) return QUERN_OK;
    qn_error_set(err, QUERN_ERR_ARGUMENT, "%.200s: %s", name,
                 recipe.preset ? "quern runs this type but cannot write it" : "no such type");
    qn_error_hint(err, "use " PRESETS);
    return QUERN_ERR_ARGUMENT;
}

static QuernStatus take_threads(const char *text, QuernError *err) {
    int64_t threads;
    if (parse_integer(text, 0, MAX_THREADS, &threads, err)) {
        qn_error_prefix(err, "THREADS");
        return QUERN_ERR_ARGUMENT;
    }
    if (option_given("--threads") && threads != flag_threads)
        return FAIL(err, QUERN_ERR_ARGUMENT, "THREADS: differs from --threads");
    flag_threads = (int32_t)threads;
    return QUERN_OK;
}

/* Beside the input's weights, under llama-quantize's name. */
static QuernStatus name_output(Job *job, QuernError *err) {
    struct stat info;
    const bool is_folder = !stat(job->input, &info) && S_ISDIR(info.st_mode);
    const char *slash = strrchr(job->input, '/');
    const int length = is_folder ? (int)strlen(job->input)
                       : slash   ? (int)(slash + 1 - job->input)
                                 : 0;
    job->output = job->default_output;
    return qn_path(job->default_output, err, "%.*s%sggml-model-%s.gguf", length, job->input,
                   length && job->input[length - 1] != '/' ? "/" : "", preset_name());
}

/* Types have numbers too, so in "IN Q4_KM 8" a misspelt type must not become a file of type 8. */
static bool names_output(int n_operands, char **operands) {
    if (n_operands != 3) return n_operands == 4;
    if (qn_preset_named(operands[1]) || !strcasecmp(operands[1], "COPY")) return false;
    return !isdigit((unsigned char)operands[2][0]) || strpbrk(operands[1], "./") ||
           !strcmp(operands[1], "-");
}

static QuernStatus take_operands(Job *job, int n_operands, char **operands, QuernError *err) {
    const int type_at = names_output(n_operands, operands) ? 2 : 1;
    job->input = operands[0];
    TRY(take_preset(operands[type_at], err));
    if (type_at + 1 < n_operands) TRY(take_threads(operands[type_at + 1], err));
    if (type_at == 1) return name_output(job, err);
    job->output = operands[1];
    if (cli.json && !dry_run && !strcmp(job->output, "-"))
        return FAIL(err, QUERN_ERR_ARGUMENT, "--json: the model itself goes to standard output");
    return QUERN_OK;
}

/* Results */

static size_t count_weights(const GgufTensor *t) {
    return tensor_rows(t) * t->dims[0];
}

static double bits_per_weight(const Job *job) {
    double bytes = 0, weights = 0;
    for (size_t i = 0; i < job->model->n_tensors; i++) {
        const size_t n = count_weights(&job->model->tensors[i]);
        bytes += (double)type_bytes(job->types[i], n);
        weights += (double)n;
    }
    return weights ? 8 * bytes / weights : 0;
}

static json_t *tensor_json(const Job *job, size_t i) {
    const GgufTensor *t = &job->model->tensors[i];
    const WeightType *type = job->types[i], *wanted = job->wanted[i];
    json_t *shape = json_array();
    for (int d = 0; d < t->n_dims; d++) {
        if (!json_array_append_new(shape, json_integer(t->dims[d]))) continue;
        json_decref(shape);
        return NULL;
    }
    return json_pack("{so so ss ss ss? sI}", "name", json_text(t->name), "shape", shape,
                     "input_type", t->type->name, "type", type->name, "fallback_from",
                     wanted == type ? NULL : wanted->name, "size",
                     (json_int_t)type_bytes(type, count_weights(t)));
}

static json_t *job_json(const Job *job) {
    json_t *tensors = json_array();
    for (size_t i = 0; i < job->model->n_tensors; i++) {
        if (!json_array_append_new(tensors, tensor_json(job, i))) continue;
        json_decref(tensors);
        return NULL;
    }
    return json_pack("{so so ss sb sI sf so}", "input", json_text(job->input), "output",
                     json_text(job->output), "type", preset_name(), "dry_run", dry_run, "size",
                     (json_int_t)job->size, "bpw", bits_per_weight(job), "tensors", tensors);
}

static void print_tensors(const Job *job) {
    for (size_t i = 0; i < job->model->n_tensors; i++) {
        const GgufTensor *t = &job->model->tensors[i];
        print_escaped(stdout, t->name, strlen(t->name));
        printf("%*s %-7s -> %-7s %9.2f MiB\n", MAX(0, 36 - (int)strlen(t->name)), "", t->type->name,
               job->types[i]->name, (double)type_bytes(job->types[i], count_weights(t)) / 0x1p20);
    }
}

/* Part of the result, unless the model has taken standard output. */
static void report_fallbacks(const Job *job, bool as_warnings) {
    size_t counts[N_TYPE_IDS][N_TYPE_IDS] = {0};
    for (size_t i = 0; i < job->model->n_tensors; i++)
        counts[job->wanted[i]->id][job->types[i]->id]++;
    for (int from = 0; from < N_TYPE_IDS; from++) {
        for (int to = 0; to < N_TYPE_IDS; to++) {
            const size_t n = counts[from][to];
            if (from == to || !n) continue;
            char line[128];
            snprintf(line, sizeof(line),
                     "%zu tensor%s fell back from %s to %s: rows are not multiples of %d", n,
                     n == 1 ? "" : "s", qn_type(from)->name, qn_type(to)->name,
                     qn_type(from)->block_values);
            if (as_warnings)
                report_warning("%s", line);
            else
                puts(line);
        }
    }
}

static QuernStatus report(const Job *job, QuernError *err) {
    if (cli.json) return print_json(job_json(job), err);
    if (!dry_run && !strcmp(job->output, "-")) {
        report_fallbacks(job, true);
    } else if (dry_run || cli.verbosity >= 0) {
        if (cli.verbosity + dry_run > 0) print_tensors(job);
        report_fallbacks(job, false);
        print_escaped(stdout, job->output, strlen(job->output));
        printf(": %s, %.2f MiB, %.2f bits per weight%s\n", preset_name(),
               (double)job->size / 0x1p20, bits_per_weight(job), dry_run ? " (not written)" : "");
    }
    return QUERN_OK;
}

/* The work */

enum { MAX_OPERANDS = 4 };

static QuernStatus check_changes(const Job *job, QuernError *err) {
    const WeightType *lacking = NULL;
    for (size_t i = 0; i < job->model->n_tensors; i++) {
        const GgufTensor *t = &job->model->tensors[i];
        if (job->types[i] == t->type) continue;
        if (!job->types[i]->encode) lacking = job->types[i];
        if (allow_requantize || !t->type->unpack) continue;
        qn_error_set(err, QUERN_ERR_UNSUPPORTED, "%s: tensor %s is already quantized, as %s",
                     job->input, t->name, t->type->name);
        qn_error_hint(err, "start from the f16 or bf16 model, or pass --allow-requantize");
        return QUERN_ERR_UNSUPPORTED;
    }
    if (lacking && dry_run) report_warning("quern reads %s but cannot write it", lacking->name);
    return QUERN_OK;
}

static void show_progress(void *arg, uint64_t done, uint64_t total) {
    (void)arg;
    progress_show("quantizing", (double)done, (double)total);
}

static QuernStatus quantize(Job *job, QuernError *err) {
    TRY(qn_source_open(&job->source, job->input, SOURCE_VOCAB, err));
    job->model = qn_source_gguf(job->source);
    job->types = calloc(2 * job->model->n_tensors + 1, sizeof(*job->types));
    if (!job->types) return FAIL_MEMORY(err);
    job->wanted = job->types + job->model->n_tensors;
    TRY(qn_choose_types(job->model, &recipe, job->types, job->wanted, err));
    TRY(check_changes(job, err));

    const ExportParams params = {
        .types = job->types,
        .preset = recipe.preset,
        .keys = new_keys.keys,
        .n_keys = new_keys.n_keys,
        .keep_split = keep_split,
        .threads = thread_count(),
        .progress = show_progress,
    };
    TRY(qn_export_size(job->source, &params, &job->size, err));
    if (!dry_run) TRY(qn_export(job->source, job->output, &params, err));
    progress_clear();
    return report(job, err);
}

static int run_operands(int n_operands, char **operands) {
    if (n_operands < 2) return report_usage("missing operand: give IN [OUT] TYPE");
    Job job = {0};
    QuernError err;
    int status = EXIT_OK;
    if (take_operands(&job, n_operands, operands, &err))
        status = report_usage_error(&err);
    else if (quantize(&job, &err))
        status = job.source && err.status == QUERN_ERR_ARGUMENT ? report_usage_error(&err)
                                                                : report_error(&err);
    free(job.types);
    qn_source_close(job.source);
    return status;
}

static int run(int n_operands, char **operands) {
    if (!option_given("-m") && !option_given("-hf")) return run_operands(n_operands, operands);
    if (n_operands == MAX_OPERANDS)
        return report_usage("%s: -m or -hf names the input already", operands[0]);
    char *words[MAX_OPERANDS] = {0};
    memcpy(words + 1, operands, n_operands * sizeof(*words));
    if (option_given("-hf") && !names_output(n_operands + 1, words))
        return report_usage("-hf: give OUT, which would otherwise be in the hub's cache");
    const char *input;
    const int status = find_model(&input, false);
    words[0] = (char *)input;
    return status ? status : run_operands(n_operands + 1, words);
}

static const Option options[] = {
    {.heading = "Types"},
    {.names = "--tensor-type",
     .value = "REGEX=TYPE",
     OPT_CALL(take_override, NULL),
     .help = "the type of tensors whose names match; may be repeated, and the first match counts"},
    {.names = "--output-tensor-type",
     .value = "TYPE",
     OPT_CALL(take_type, &recipe.output),
     .choices = type_names,
     .help = "the type of output.weight, or of embeddings tied to it"},
    {.names = "--token-embedding-type",
     .value = "TYPE",
     OPT_CALL(take_type, &recipe.embedding),
     .choices = type_names,
     .help = "the type of token_embd.weight"},
    {.names = "--leave-output-tensor",
     OPT_SET(&recipe.leave_output),
     .help = "copy output.weight as it is"},
    {.names = "--pure",
     OPT_SET(&recipe.pure),
     .help = "use the base type for all tensors, not a mixture"},
    {.names = "--allow-requantize",
     OPT_SET(&allow_requantize),
     .help = "convert tensors that are already quantized, although errors add up"},
    {.names = "--tensor-type-file", OPT_REFUSED, .help = "repeat --tensor-type"},
    {.names = "--imatrix --include-weights --exclude-weights",
     OPT_REFUSED,
     .help = "every weight counts the same"},
    {.heading = "Output"},
    {.names = "--keep-split", OPT_SET(&keep_split), .help = "write one shard for each shard of IN"},
    {.names = "--override-kv",
     .value = "KEY=TYPE:VALUE",
     OPT_CALL(take_key, NULL),
     .help = "set a key, whose TYPE is int, float, bool or str; may be repeated"},
    {.names = "--dry-run",
     OPT_SET(&dry_run),
     .help = "print each tensor's type and the size, and write nothing"},
    {.names = "--prune-layers", OPT_REFUSED, .help = "every layer is kept"},
    {.group = thread_options},
    {.heading = "In the place of IN", .group = model_options},
    {0},
};

static const Section sections[] = {
    {"Types",
     "A TYPE names a mixture: most matrices get its base type, the sensitive ones get more bits, "
     "and "
     "norms and biases are copied. The choices are those of llama-quantize, whose numbers and "
     "short "
     "names (Q4_K for Q4_K_M) work too. COPY changes only the tensors that options name.\n\n"
     "Where a type's blocks do not divide a tensor's rows, q4_K falls back to q5_0, q5_K to q5_1 "
     "and "
     "q6_K to q8_0, and those to f16. The summary counts the fallbacks."},
    {"Output",
     "OUT appears whole or not at all, and its bytes depend on neither the threads nor the CPU. A "
     "weight that is NaN, infinite or too large for its type is an error that gives its place.\n\n"
     "One summary goes to standard output; -v adds a line for each tensor and -q prints nothing. "
     "With --json it is an object with input, output, type, dry_run, size (in bytes, as one file), "
     "bpw and "
     "tensors. Each tensor has name, shape, input_type, type, fallback_from (or null) and size."},
    {0},
};

static const Example examples[] = {
    {"Make a 4-bit model.", "quern-quantize model-f16.gguf model-q4.gguf Q4_K_M"},
    {"Start from a checkpoint, and keep attention at 8 bits.",
     "quern-quantize --tensor-type attn=q8_0 SmolLM2-135M/ small.gguf Q4_K_M"},
    {"Find the size without writing.",
     "quern-quantize --dry-run --json model-f16.gguf Q5_K_M | jq .size"},
    {0},
};

static const Tool tool = {
    .name = "quantize",
    .summary = "make a smaller model file",
    .usage = "[options] IN [OUT] TYPE [THREADS]",
    .description =
        "IN is a GGUF file, split or not, or a Hugging Face checkpoint folder. OUT defaults "
        "to ggml-model-TYPE.gguf beside the input's weights, and - is standard output.\n\n"
        "TYPE is " PRESETS ".",
    .sections = sections,
    .examples = examples,
    .options = options,
    .min_operands = 1,
    .max_operands = MAX_OPERANDS,
    .operand_files = COMPLETE_GGUF,
    .operand_words = CHOICES("Q8_0", "Q6_K", "Q5_K_M", "Q5_K_S", "Q5_1", "Q5_0", "Q4_K_M", "Q4_K_S",
                             "Q4_1", "Q4_0", "F32", "F16", "BF16", "COPY"),
    .run = run,
};

int main(int argc, char **argv) {
    const int status = tool_main(&tool, argc, argv);
    for (size_t i = 0; i < recipe.n_overrides; i++) free((char *)overrides[i].pattern);
    free(overrides);
    qn_gguf_close(&new_keys);
    return status;
}
