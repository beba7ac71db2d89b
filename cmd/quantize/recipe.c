/* --recipe and --save-recipe. */
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "base/output.h"
#include "common/input.h"
#include "quantize/job.h"

enum { MAX_RECIPE_BYTES = 16 << 20 };

/* Stands for the type of a tensor that the recipe omits. No quantizable one has it. */
#define UNLISTED qn_type(TYPE_I8)

static QuernStatus check_recipe(const QuantizeJob *job, const Rung *rung, size_t n_foreign,
                                QuernError *err) {
    for (size_t i = 0; i < job->model->n_tensors; i++) {
        const GgufTensor *t = &job->model->tensors[i];
        if (qn_tensor_role(t) == QUANT_NEVER && rung->listed[i] != UNLISTED &&
            rung->listed[i] != job->stored[i])
            report_warning("%s: tensor %s is never quantized, so it stays %s", flags.recipe_in,
                           t->name, job->stored[i]->name);
        if (rung->wanted[i] != UNLISTED || t->type == UNLISTED) continue;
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

static QuernStatus read_recipe(QuantizeJob *job, Rung *rung, size_t *n_foreign, QuernError *err) {
    TextInput input;
    char *text = NULL;
    size_t size = 0;
    const bool is_text = !is_gguf(flags.recipe_in);
    TRY(input_open(&input, flags.recipe_in, err));
    *new_input(job) = input.id;
    QuernStatus status =
        is_text ? input_read_settings(&input, MAX_RECIPE_BYTES, &text, &size, err) : QUERN_OK;
    if (!status)
        status = qn_recipe_read(input.name, (Text){text, size}, job->model, rung->listed,
                                &rung->params.preset, n_foreign, err);
    input_close(&input);
    free(text);
    return status;
}

static bool has_role(const Gguf *model, QuantRole role) {
    for (size_t i = 0; i < model->n_tensors; i++)
        if (qn_tensor_role(&model->tensors[i]) == role) return true;
    return false;
}

static void warn_of_idle_options(const QuantizeJob *job, const Rung *rung) {
    const Recipe *r = &flags.recipe;
    const bool has_output = has_role(job->model, QUANT_OUTPUT);
    const GgufTensor *table = qn_gguf_tensor(job->model, "token_embd.weight");
    if (r->leave_output && !has_output)
        report_warning("--leave-output-tensor: the model has no output.weight; "
                       "--token-embedding-type sets the type of tied embeddings");
    if (r->embedding && !has_role(job->model, QUANT_EMBEDDING))
        report_warning("--token-embedding-type: the model has no token_embd.weight");
    if (r->output && !has_output &&
        (!table || rung->wanted[table - job->model->tensors] != r->output))
        report_warning("--output-tensor-type: the model has no output.weight%s",
                       table ? ", and another option sets the type of its tied embeddings" : "");
}

static void warn_of_idle_pattern(const char *pattern) {
    report_warning(
        "pattern '%s': no effect, since other options win in every tensor that it matches",
        pattern);
}

QuernStatus choose_types(QuantizeJob *job, Rung *rung, const WeightType *const *listed,
                         QuernError *err) {
    const bool warns = rung == job->rungs; /* options are as idle in one rung as in the next */
    size_t n_foreign = 0;
    Recipe recipe = flags.recipe;
    recipe.preset = rung->params.preset = rung->preset;
    recipe.listed = flags.recipe_in ? rung->listed : listed;
    recipe.kept = job->stored;
    recipe.report_idle = warns ? warn_of_idle_pattern : NULL;
    if (flags.recipe_in) {
        TRY(read_recipe(job, rung, &n_foreign, err));
        /* A prediction head that it omits gets the types of its preset. */
        if (!recipe.preset) recipe.preset = rung->params.preset;
        const int32_t head = qn_first_prediction_layer(job->model);
        for (size_t i = 0; i < job->model->n_tensors; i++) {
            const bool in_head = qn_tensor_layer(job->model->tensors[i].name) >= head;
            if (!rung->listed[i] && !in_head) rung->listed[i] = UNLISTED;
        }
    }
    TRY(qn_choose_types(job->model, &recipe, rung->types, rung->wanted, err));
    if (warns) warn_of_idle_options(job, rung);
    return flags.recipe_in ? check_recipe(job, rung, n_foreign, err) : QUERN_OK;
}

QuernStatus open_recipe_file(const QuantizeJob *job, Rung *rung, QuernError *err) {
    if (!flags.recipe_out) return QUERN_OK;
    EACH_RUNG(other, job) {
        if (job->checks_output && same_place(rung->recipe_path, other->output))
            return FAIL(err, QUERN_ERR_ARGUMENT, "--save-recipe: %s is OUT too", rung->recipe_path);
    }
    size_t n_inputs;
    FileId *inputs = qn_export_inputs(job->source, &rung->params, &n_inputs);
    if (!inputs) return FAIL_MEMORY(err);
    const QuernStatus status =
        qn_output_open(&rung->recipe_file, rung->recipe_path, inputs, n_inputs, err);
    free(inputs);
    return status;
}

QuernStatus write_recipe(const QuantizeJob *job, const Rung *rung, QuernError *err) {
    if (!rung->recipe_file) return QUERN_OK;
    return qn_recipe_write(rung->recipe_file, job->model, rung->types, rung->params.preset, err);
}
