/* The operands, in llama-quantize's order: IN [OUT] TYPE [THREADS]. */
#include <ctype.h>
#include <string.h>
#include <strings.h>
#include <sys/stat.h>

#include "base/output.h"
#include "base/pool.h"
#include "quantize/job.h"

static bool is_type(const char *word) {
    return qn_preset_named(word) || !strcasecmp(word, "COPY");
}

static QuernStatus take_preset(const char *name, QuernError *err) {
    if (!strcasecmp(name, "COPY"))
        return flags.recipe.pure ? FAIL(err, QUERN_ERR_ARGUMENT, "--pure: COPY has no base type")
                                 : QUERN_OK;
    const Preset *preset = flags.recipe.preset = qn_preset_named(name);
    if (preset && qn_type(preset->base)->encode) return QUERN_OK;
    const char *why = "no such type";
    if (preset)
        why = "quern runs this type but cannot write it";
    else if (strstr(name, ".gguf"))
        why = "TYPE must follow the files";
    qn_error_set(err, QUERN_ERR_ARGUMENT, "%.200s: %s", name, why);
    qn_error_hint(err, "use %s", names.phrase);
    return QUERN_ERR_ARGUMENT;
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
static QuernStatus name_output(QuantizeJob *job, QuernError *err) {
    struct stat info;
    const bool is_folder = !stat(job->input, &info) && S_ISDIR(info.st_mode);
    const char *folder_end = is_folder ? strchr(job->input, '\0') : file_name_of(job->input);
    const int length = (int)(folder_end - job->input);
    job->output = job->default_output;
    return qn_path(job->default_output, err, "%.*s%sggml-model-%s.gguf", length, job->input,
                   length && job->input[length - 1] != '/' ? "/" : "",
                   flags.recipe.preset ? flags.recipe.preset->name : "COPY");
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
    const bool model = job->checks_output && qn_is_stdout(job->output);
    const bool recipe = flags.recipe_out && qn_is_stdout(flags.recipe_out);
    if (model + recipe + cli.json < 2) return QUERN_OK;
    return FAIL(err, QUERN_ERR_ARGUMENT, "%s: the %s itself goes to standard output",
                cli.json ? "--json" : "--save-recipe", model ? "model" : "recipe");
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
    job->output = has_output ? operands[1] : "-";
    job->checks_output = has_output || !flags.dry_run;
    TRY(has_type ? take_preset(operands[type_at], err) : refuse_type(n_operands, operands, err));
    if (threads_at < n_operands) TRY(take_threads(operands[threads_at], err));
    if (has_type && !has_output) TRY(name_output(job, err));
    return check_stdout(job, err);
}
