/* The report of quern-convert-check, as JSON. */
#include <math.h>

#include "cli/json_out.h"
#include "print.h"

/* JSON has no infinity. */
static json_t *number(double value) {
    return isfinite(value) ? json_real(value) : json_null();
}

static json_t *finding_json(const char *stage, const Finding *f) {
    return json_pack("{ss so so}", "stage", stage, "name", json_text(f->name), "detail",
                     json_text(f->detail));
}

static json_t *found_json(Found f) {
    return f.finding ? finding_json(stage_name(f.result, f.stage), f.finding) : json_null();
}

static json_t *findings_json(const char *stage, const Findings *findings) {
    json_t *list = json_array();
    for (size_t i = 0; i < MIN(findings->count, MAX_FINDINGS); i++)
        list_add(&list, finding_json(stage, &findings->kept[i]));
    return list;
}

static json_t *stages_json(const CheckResult *r) {
    json_t *list = json_array();
    for (Stage stage = 0; stage < N_STAGES; stage++) {
        const StageResult *s = &r->stages[stage];
        const char *name = stage_name(r, stage);
        if (!name) continue;
        const bool known = s->ran && (s->faults.count || !s->doubts.count);
        list_add(&list,
                 json_pack("{ss so sI sI so so so}", "stage", name, "ok",
                           known ? json_boolean(!s->faults.count) : json_null(), "n_checked",
                           (json_int_t)s->n_checked, "n_failures", (json_int_t)s->faults.count,
                           "failures", findings_json(name, &s->faults), "doubts",
                           findings_json(name, &s->doubts), "notes",
                           findings_json(name, &s->notes)));
    }
    return list;
}

static json_t *tensors_json(const CheckResult *r) {
    json_t *list = json_array();
    for (const TensorResult *t = r->tensors; t < r->tensors + r->n_tensors; t++)
        list_add(&list,
                 json_pack("{so ss sb so so so so so so sI so so so}", "name", json_text(t->name),
                           "type", t->type->name, "ok", !t->failed, "error", number(t->error),
                           "fresh_error", number(t->fresh_error), "limit", number(t->limit),
                           "stretch_error", number(t->worst), "stretch_limit",
                           number(t->worst_limit), "value_loss", number(t->loss), "n_misplaced",
                           (json_int_t)t->n_misplaced, "scale", number(t->scale), "min_scale",
                           number(t->least_scale), "max_scale", number(t->most_scale)));
    return list;
}

static json_t *own_nmse(const Agreement *a) {
    return a->with_reference ? number(a->own_nmse) : json_null();
}

static json_t *layers_json(const CheckResult *r) {
    json_t *list = json_array();
    for (const LayerResult *l = r->layers; l < r->layers + r->n_layers; l++)
        list_add(&list,
                 json_pack("{ss so so so so}", "name", l->name, "nmse", number(l->agreement.nmse),
                           "fresh_nmse", number(l->agreement.fresh_nmse), "max_nmse",
                           number(l->agreement.limit), "checkpoint_nmse", own_nmse(&l->agreement)));
    return list;
}

/* The figures are the first result's, and the verdict is that of all. NULL if memory ran out. */
static json_t *report_json(const CheckResult *r, size_t n_results) {
    const LogitsResult *l = &r->logits;
    const bool ran = r->stages[STAGE_LOGITS].ran;
    const struct {
        const char *name;
        double value;
        bool known;
    } figures[] = {
        {"nmse", l->agreement.nmse, ran},
        {"fresh_nmse", l->agreement.fresh_nmse, ran},
        {"max_nmse", l->agreement.limit, ran},
        {"worst_nmse", l->worst_nmse, ran},
        {"checkpoint_nmse", l->agreement.own_nmse, l->agreement.with_reference},
        {"kld_mean", l->divergence, l->are_distributions},
        {"fresh_kld", l->fresh_divergence, l->are_distributions},
        {"kld_limit", l->divergence_limit, l->are_distributions},
        {"shift", l->shift, l->are_distributions},
        {"kld_max", l->max_divergence, l->are_distributions},
        {"same_top", l->same_top, l->are_distributions},
        {"top_10", l->shared_top_k, l->are_distributions},
    };
    const Found fault = first_fault(r, n_results), doubt = first_doubt(r, n_results);
    const char *verdict = "faithful";
    if (fault.finding)
        verdict = "failed";
    else if (doubt.finding)
        verdict = "unsure";
    json_t *report = json_pack("{sb ss so so ss}", "ok", !fault.finding && !doubt.finding,
                               "verdict", verdict, "first_failure", found_json(fault),
                               "first_doubt", found_json(doubt), "method", method_names[r->method]);
    int failed = 0;
    for (size_t i = 0; i < COUNT(figures); i++)
        failed |= json_object_set_new(report, figures[i].name,
                                      figures[i].known ? number(figures[i].value) : json_null());
    failed |= json_object_update_new(
        report, json_pack("{so so so so}", "worst_position",
                          ran ? json_integer(l->worst_position) : json_null(), "stages",
                          stages_json(r), "layers", layers_json(r), "tensors", tensors_json(r)));
    if (failed) json_decref(report);
    return failed ? NULL : report;
}

QuernStatus print_json_report(const Results *results, QuernError *err) {
    json_t *report = report_json(results->each, results->count);
    if (results->count > 1 &&
        json_object_set_new(report, "mmproj", report_json(&results->each[1], 1))) {
        json_decref(report);
        report = NULL;
    }
    return print_json(report, err);
}
