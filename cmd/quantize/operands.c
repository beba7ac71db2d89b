/* The operands, in llama-quantize's order: IN [OUT] TYPE [THREADS]. */
#include <ctype.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <sys/stat.h>

#include "base/output.h"
#include "base/pool.h"
#include "quantize/calibrate.h"

#define FIELD_NAME "{type}"

bool is_type(const char *word) {
    char first[32];
    snprintf(first, sizeof(first), "%.*s", (int)strcspn(word, ","), word);
    return qn_preset_named(first) || !strcasecmp(first, "COPY");
}

static QuernStatus take_preset(Rung *rung, const char *name, QuernError *err) {
    const Preset *preset = rung->preset = qn_preset_named(name);
    snprintf(rung->name, sizeof(rung->name), "%s", preset ? preset->name : "COPY");
    if (!strcasecmp(name, "COPY"))
        return flags.recipe.pure ? FAIL(err, QUERN_ERR_ARGUMENT, "--pure: COPY has no base type")
                                 : QUERN_OK;
    if (preset) return QUERN_OK;
    const char *why = strstr(name, ".gguf") ? "TYPE must follow the files" : "no such type";
    qn_error_set(err, QUERN_ERR_ARGUMENT, "%.200s: %s", name, why);
    qn_error_hint(err, "use %s", names.phrase);
    return QUERN_ERR_ARGUMENT;
}

static QuernStatus take_presets(QuantizeJob *job, const char *text, QuernError *err) {
    char *list = strdup(text);
    QuernStatus status = list ? QUERN_OK : FAIL_MEMORY(err);
    for (char *rest = list, *item; !status && (item = strsep(&rest, ","));) {
        if (!*item && *text)
            status =
                FAIL(err, QUERN_ERR_ARGUMENT, "%.200s: the list of types has an empty place", text);
        else if (job->n_rungs == MAX_RUNGS)
            status = FAIL(err, QUERN_ERR_ARGUMENT, "TYPE: lists more than %d", MAX_RUNGS);
        else
            status = take_preset(&job->rungs[job->n_rungs++], item, err);
    }
    free(list);
    return status;
}

static QuernStatus take_threads(const char *text, QuernError *err) {
    int64_t threads;
    if (parse_integer(text, 0, MAX_THREADS, &threads, err)) {
        qn_error_prefix(err, "THREADS");
        qn_error_hint(err, "the order is IN OUT TYPE THREADS");
        return QUERN_ERR_ARGUMENT;
    }
    if (option_given("--threads") && threads != flag_threads)
        return FAIL(err, QUERN_ERR_ARGUMENT, "THREADS: differs from --threads");
    flag_threads = (int32_t)threads;
    return QUERN_OK;
}

/* Beside the input's weights, under llama-quantize's name. */
static QuernStatus name_default_output(Rung *rung, const char *input, QuernError *err) {
    struct stat info;
    const bool is_folder = !stat(input, &info) && S_ISDIR(info.st_mode);
    const char *folder_end = is_folder ? strchr(input, '\0') : file_name_of(input);
    const int length = (int)(folder_end - input);
    return qn_path(rung->output, err, "%.*s%sggml-model-%s.gguf", length, input,
                   length && input[length - 1] != '/' ? "/" : "", rung->name);
}

/* Puts a rung's name for each {type}. `what` is for messages. */
static QuernStatus spell_path(char *path, const char *pattern, const QuantizeJob *job,
                              const Rung *rung, const char *what, QuernError *err) {
    const bool has_field = strstr(pattern, FIELD_NAME);
    if (has_field && !*rung->name)
        return FAIL(err, QUERN_ERR_ARGUMENT, "%s: with --recipe, no type stands for " FIELD_NAME,
                    what);
    if (!has_field && job->n_rungs > 1) {
        qn_error_set(err, QUERN_ERR_ARGUMENT, "%s: %.200s is one name for %d files", what, pattern,
                     job->n_rungs);
        qn_error_hint(err, "put " FIELD_NAME " in it, as in model-" FIELD_NAME ".gguf");
        return QUERN_ERR_ARGUMENT;
    }
    char done[PATH_MAX] = "";
    for (const char *field; (field = strstr(pattern, FIELD_NAME));) {
        TRY(qn_path(path, err, "%s%.*s%s", done, (int)(field - pattern), pattern, rung->name));
        memcpy(done, path, strlen(path) + 1);
        pattern = field + strlen(FIELD_NAME);
    }
    return qn_path(path, err, "%s%s", done, pattern);
}

/* `output` is NULL if none was given. */
static QuernStatus name_files(QuantizeJob *job, const char *output, bool has_type,
                              QuernError *err) {
    EACH_RUNG(rung, job) {
        if (output)
            TRY(spell_path(rung->output, output, job, rung, "OUT", err));
        else if (has_type || job->n_rungs > 1)
            TRY(name_default_output(rung, job->input, err));
        else
            TRY(qn_path(rung->output, err, "-"));
        if (flags.recipe_out)
            TRY(spell_path(rung->recipe_path, flags.recipe_out, job, rung, "--save-recipe", err));
        for (const Rung *earlier = job->rungs; earlier < rung; earlier++) {
            if (!strcmp(earlier->name, rung->name))
                return FAIL(err, QUERN_ERR_ARGUMENT, "%s: is listed twice", rung->name);
            if (same_place(earlier->output, rung->output))
                return FAIL(err, QUERN_ERR_ARGUMENT, "%s: is the same file as %s", rung->output,
                            earlier->output);
        }
    }
    return QUERN_OK;
}

/* Types have numbers too, so in "IN Q4_KM 8" a misspelt type must not become a file of type 8. */
bool names_output(int n_operands, char **operands, bool has_type) {
    if (!has_type) return n_operands > 1;
    if (n_operands != 3) return n_operands == 4;
    if (is_type(operands[1])) return false;
    return !isdigit((unsigned char)operands[2][0]) || strpbrk(operands[1], "./") ||
           !strcmp(operands[1], "-");
}

/* A number can only be THREADS here. */
static QuernStatus refuse_type(int n_operands, char **operands, QuernError *err) {
    for (int i = 1; i < n_operands; i++) {
        const bool is_threads = i == 2 && isdigit((unsigned char)operands[i][0]);
        if (i < 3 && (is_threads || !is_type(operands[i]))) continue;
        qn_error_set(err, QUERN_ERR_ARGUMENT,
                     "%.200s: an option chooses the types, so the operands are IN OUT [THREADS]",
                     operands[i]);
        if (flags.recipe_in) qn_error_hint(err, "--recipe reads one, and --save-recipe writes one");
        return QUERN_ERR_ARGUMENT;
    }
    return QUERN_OK;
}

/* Standard output can carry only one thing. */
static QuernStatus check_stdout(const QuantizeJob *job, QuernError *err) {
    bool model = false;
    EACH_RUNG(rung, job) model |= job->checks_output && qn_is_stdout(rung->output);
    const bool recipe = flags.recipe_out && qn_is_stdout(flags.recipe_out);
    const bool sample = flags.sample_out && qn_is_stdout(flags.sample_out);
    if (model + recipe + sample + cli.json < 2) return QUERN_OK;
    const char *flag = sample ? "--save-sample" : "--save-recipe";
    const char *first = recipe ? "recipe" : "sample";
    return FAIL(err, QUERN_ERR_ARGUMENT, "%s: the %s itself goes to standard output",
                cli.json ? "--json" : flag, model ? "model" : first);
}

QuernStatus take_operands(QuantizeJob *job, int n_operands, char **operands, bool has_type,
                          QuernError *err) {
    if (n_operands < 2 && (has_type || !flags.dry_run))
        return FAIL(err, QUERN_ERR_ARGUMENT, "missing operand: give IN %s",
                    has_type ? "[OUT] TYPE" : "OUT");
    const bool has_output = names_output(n_operands, operands, has_type);
    const int type_at = has_output ? 2 : 1;
    const int threads_at = has_type ? type_at + 1 : type_at;
    job->input = operands[0];
    job->checks_output = has_output || !flags.dry_run;
    job->rungs = calloc(MAX_RUNGS, sizeof(*job->rungs));
    if (!job->rungs) return FAIL_MEMORY(err);
    TRY(has_type ? take_presets(job, operands[type_at], err)
                 : refuse_type(n_operands, operands, err));
    if (!has_type) job->n_rungs = has_budget() ? name_budgets(job->rungs) : 1;
    if (threads_at < n_operands) TRY(take_threads(operands[threads_at], err));
    TRY(name_files(job, has_output ? operands[1] : NULL, has_type, err));
    return check_stdout(job, err);
}
