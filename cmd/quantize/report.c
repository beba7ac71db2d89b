/* Each tensor's type, size and error, as a table or as JSON. */
#include <math.h>
#include <string.h>

#include "base/output.h"
#include "cli/json_out.h"
#include "quantize/job.h"

static const char *preset_name(const Rung *rung) {
    if (rung->params.preset) return rung->params.preset->name;
    return flags.recipe_in ? "MIXED" : "COPY";
}

static bool stdout_is_taken(const QuantizeJob *job) {
    EACH_RUNG(rung, job) {
        if (!flags.dry_run && qn_is_stdout(rung->output)) return true;
    }
    return (flags.recipe_out && qn_is_stdout(flags.recipe_out)) ||
           (flags.sample_out && qn_is_stdout(flags.sample_out));
}

static bool prints_table(const QuantizeJob *job) {
    return !stdout_is_taken(job) && cli.verbosity >= 0;
}

bool reports_errors(const QuantizeJob *job) {
    return !flags.skip_errors && (cli.json || prints_table(job));
}

static size_t count_weights(const GgufTensor *t) {
    return tensor_rows(t) * t->dims[0];
}

static double bits_per_weight(const QuantizeJob *job, const Rung *rung) {
    double bytes = 0, weights = 0;
    for (size_t i = 0; i < job->model->n_tensors; i++) {
        const size_t n = count_weights(&job->model->tensors[i]);
        bytes += (double)type_bytes(rung->types[i], n);
        weights += (double)n;
    }
    return weights ? 8 * bytes / weights : 0;
}

/* The norm of a tensor's errors over that of its weights; NaN if that is not known. */
static double relative_error(const QuantizeJob *job, const Rung *rung, size_t i, bool weighted) {
    if (!rung->params.errors || (weighted && !job->importance[i])) return NAN;
    const TensorError *e = &rung->errors[i];
    const double errors = weighted ? e->important_errors : e->errors;
    const double weights = weighted ? e->important_weights : e->weights;
    if (errors == 0) return 0;
    return weights > 0 && isfinite(weights + errors) ? sqrt(errors / weights) : NAN;
}

static json_t *error_json(const QuantizeJob *job, const Rung *rung, size_t i, bool weighted) {
    const double error = relative_error(job, rung, i, weighted);
    return isnan(error) ? json_null() : json_real(error);
}

static json_t *tensor_json(const QuantizeJob *job, const Rung *rung, size_t i) {
    const GgufTensor *t = &job->model->tensors[i];
    const WeightType *type = rung->types[i], *wanted = rung->wanted[i];
    json_t *shape = json_array();
    for (int d = 0; d < t->n_dims; d++) list_add(&shape, json_integer(t->dims[d]));
    return json_pack("{so so ss ss ss? sI so so}", "name", json_text(t->name), "shape", shape,
                     "input_type", job->stored[i]->name, "type", type->name, "fallback_from",
                     wanted == type ? NULL : wanted->name, "size",
                     (json_int_t)type_bytes(type, count_weights(t)), "error",
                     error_json(job, rung, i, false), "weighted_error",
                     error_json(job, rung, i, true));
}

static json_t *rung_json(const QuantizeJob *job, const Rung *rung) {
    json_t *tensors = json_array();
    for (size_t i = 0; i < job->model->n_tensors; i++)
        list_add(&tensors, tensor_json(job, rung, i));
    return json_pack("{so so ss sb sI sf so}", "input", json_text(job->input), "output",
                     json_text(rung->output), "type", preset_name(rung), "dry_run", flags.dry_run,
                     "size", (json_int_t)rung->size, "bpw", bits_per_weight(job, rung), "tensors",
                     tensors);
}

static void print_error(double error) {
    if (isnan(error))
        printf(" %9s", "-");
    else
        printf(" %8.3f%%", 100 * error);
}

static void print_tensors(const QuantizeJob *job, const Rung *rung) {
    int width = (int)strlen("tensor"), n_errors = rung->params.errors != NULL;
    for (size_t i = 0; i < job->model->n_tensors; i++) {
        width = MAX(width, (int)strlen(job->model->tensors[i].name));
        if (job->importance[i] && n_errors) n_errors = 2;
    }
    printf("%-*s  %-7s %-7s %9s%s%s\n", width, "tensor", "from", "to", "MiB",
           n_errors ? "     error" : "", n_errors > 1 ? "  weighted" : "");
    for (size_t i = 0; i < job->model->n_tensors; i++) {
        const GgufTensor *t = &job->model->tensors[i];
        print_escaped(stdout, t->name, strlen(t->name));
        printf("%*s  %-7s %-7s %9.2f", width - (int)strlen(t->name), "", job->stored[i]->name,
               rung->types[i]->name, (double)type_bytes(rung->types[i], count_weights(t)) / 0x1p20);
        for (int k = 0; k < n_errors; k++) print_error(relative_error(job, rung, i, k));
        putchar('\n');
    }
}

/* Part of the result, unless the model has taken standard output. */
static void report_fallbacks(const QuantizeJob *job, const Rung *rung, bool as_warnings) {
    size_t counts[N_TYPE_IDS][N_TYPE_IDS] = {0};
    for (size_t i = 0; i < job->model->n_tensors; i++)
        counts[rung->wanted[i]->id][rung->types[i]->id]++;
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

static void print_summary(const QuantizeJob *job, const Rung *rung) {
    print_escaped(stdout, rung->output, strlen(rung->output));
    printf(": %s, %.2f MiB, %.2f bits per weight%s\n", preset_name(rung),
           (double)rung->size / 0x1p20, bits_per_weight(job, rung),
           flags.dry_run ? " (not written)" : "");
}

/* A ladder's summaries come last, so that they stand together. */
static void print_rungs(const QuantizeJob *job) {
    const bool has_headings = job->n_rungs > 1 && prints_table(job);
    EACH_RUNG(rung, job) {
        if (has_headings) puts(rung->name);
        if (prints_table(job)) print_tensors(job, rung);
        if (prints_table(job) || job->n_rungs == 1) report_fallbacks(job, rung, false);
        if (has_headings) putchar('\n');
    }
    EACH_RUNG(rung, job) print_summary(job, rung);
}

QuernStatus report_job(const QuantizeJob *job, QuernError *err) {
    if (cli.json) {
        EACH_RUNG(rung, job) TRY(print_json(rung_json(job, rung), err));
    } else if (stdout_is_taken(job)) {
        EACH_RUNG(rung, job) report_fallbacks(job, rung, true);
    } else if (prints_table(job) || flags.dry_run) {
        print_rungs(job);
    }
    return QUERN_OK;
}
