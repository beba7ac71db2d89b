/* --recipe and --save-recipe. */
#include <libgen.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "base/output.h"
#include "common/input.h"
#include "quantize/job.h"

enum { MAX_RECIPE_BYTES = 16 << 20 };

/* Stands for the type of a tensor that the recipe omits. No quantizable one has it. */
#define UNLISTED qn_type(TYPE_I8)

static QuernStatus check_recipe(const QuantizeJob *job, size_t n_foreign, QuernError *err) {
    for (size_t i = 0; i < job->model->n_tensors; i++) {
        const GgufTensor *t = &job->model->tensors[i];
        if (qn_tensor_role(t) == QUANT_NEVER && job->listed[i] != UNLISTED &&
            job->listed[i] != t->type)
            report_warning("%s: tensor %s is never quantized, so it stays %s", flags.recipe_in,
                           t->name, t->type->name);
        if (job->wanted[i] != UNLISTED || t->type == UNLISTED) continue;
        qn_error_set(err, QUERN_ERR_FORMAT, "%s: has no type for tensor %s", flags.recipe_in,
                     t->name);
        qn_error_hint(err, "use a recipe from a model of this shape, or add --tensor-type");
        return QUERN_ERR_FORMAT;
    }
    if (n_foreign)
        report_warning("%s: names %zu tensor%s that the model lacks", flags.recipe_in, n_foreign,
                       n_foreign == 1 ? "" : "s");
    return QUERN_OK;
}

/* Opens nothing but a regular file, since a pipe can be read only once. */
static bool is_gguf(const char *path) {
    struct stat info;
    MappedFile file;
    if (stat(path, &info) || !S_ISREG(info.st_mode) || qn_file_map(&file, path, NULL)) return false;
    const bool found = file.size >= 4 && !memcmp(file.data, "GGUF", 4);
    qn_file_unmap(&file);
    return found;
}

static QuernStatus read_recipe(QuantizeJob *job, size_t *n_foreign, QuernError *err) {
    TextInput input;
    char *text = NULL;
    size_t size = 0;
    const bool is_text = !is_gguf(flags.recipe_in);
    TRY(input_open(&input, flags.recipe_in, err));
    job->inputs[job->params.n_inputs++] = input.id;
    QuernStatus status =
        is_text ? input_read_settings(&input, MAX_RECIPE_BYTES, &text, &size, err) : QUERN_OK;
    if (!status)
        status = qn_recipe_read(input.name, (Text){text, size}, job->model, job->listed,
                                &job->params.preset, n_foreign, err);
    input_close(&input);
    free(text);
    return status;
}

static bool has_role(const Gguf *model, QuantRole role) {
    for (size_t i = 0; i < model->n_tensors; i++)
        if (qn_tensor_role(&model->tensors[i]) == role) return true;
    return false;
}

static void warn_of_idle_options(const QuantizeJob *job) {
    const Recipe *r = &flags.recipe;
    const bool has_output = has_role(job->model, QUANT_OUTPUT);
    const GgufTensor *table = qn_gguf_tensor(job->model, "token_embd.weight");
    if (r->leave_output && !has_output)
        report_warning("--leave-output-tensor: the model has no output.weight; "
                       "--token-embedding-type sets the type of tied embeddings");
    if (r->embedding && !has_role(job->model, QUANT_EMBEDDING))
        report_warning("--token-embedding-type: the model has no token_embd.weight");
    if (r->output && !has_output &&
        (!table || job->wanted[table - job->model->tensors] != r->output))
        report_warning("--output-tensor-type: the model has no output.weight%s",
                       table ? ", and another option sets the type of its tied embeddings" : "");
}

static void warn_of_idle_pattern(const char *pattern) {
    report_warning(
        "pattern '%s': no effect, since other options win in every tensor that it matches",
        pattern);
}

QuernStatus choose_types(QuantizeJob *job, QuernError *err) {
    size_t n_foreign = 0;
    job->params.preset = flags.recipe.preset;
    flags.recipe.report_idle = warn_of_idle_pattern;
    if (flags.recipe_in) {
        TRY(read_recipe(job, &n_foreign, err));
        for (size_t i = 0; i < job->model->n_tensors; i++)
            if (!job->listed[i]) job->listed[i] = UNLISTED;
        flags.recipe.listed = job->listed;
    }
    TRY(qn_choose_types(job->model, &flags.recipe, job->types, job->wanted, err));
    warn_of_idle_options(job);
    return flags.recipe_in ? check_recipe(job, n_foreign, err) : QUERN_OK;
}

bool same_place(const char *a, const char *b) {
    FileId x, y;
    if (!qn_file_id(&x, a) || !qn_file_id(&y, b)) {
        char copies[4]
                   [PATH_MAX]; /* a, b, a, b: basename() and dirname() may change their argument */
        for (int i = 0; i < 4; i++)
            if (qn_path(copies[i], NULL, "%s", i % 2 ? b : a)) return false;
        if (strcmp(basename(copies[0]), basename(copies[1])) != 0) return false;
        if (!qn_file_id(&x, dirname(copies[2])) || !qn_file_id(&y, dirname(copies[3])))
            return false;
    }
    return same_file(x, y);
}

/* Opens an output that is none of the inputs. */
static QuernStatus open_apart(OutputFile **file, const QuantizeJob *job, const char *path,
                              QuernError *err) {
    size_t n_inputs;
    FileId *inputs = qn_export_inputs(job->source, &job->params, &n_inputs);
    if (!inputs) return FAIL_MEMORY(err);
    const QuernStatus status = qn_output_open(file, path, inputs, n_inputs, err);
    free(inputs);
    return status;
}

QuernStatus open_recipe_file(QuantizeJob *job, QuernError *err) {
    if (!flags.recipe_out) return QUERN_OK;
    if (job->checks_output && same_place(flags.recipe_out, job->output))
        return FAIL(err, QUERN_ERR_ARGUMENT, "--save-recipe: %s is OUT too", flags.recipe_out);
    return open_apart(&job->recipe_file, job, flags.recipe_out, err);
}

QuernStatus write_recipe(QuantizeJob *job, QuernError *err) {
    if (!job->recipe_file) return QUERN_OK;
    return qn_recipe_write(job->recipe_file, job->model, job->types, job->params.preset, err);
}
