/* The report of quern-convert-check, for people. */
#include <string.h>

#include "cli/report.h"
#include "print.h"

enum { FEW_FINDINGS = 5 };

const char *const stage_names[N_STAGES] = {"metadata", "tokenizer", "tensors", "activations",
                                           "logits"};

const char *const method_names[N_METHODS] = {"plain", "imatrix", "calibrated"};

const char *stage_name(const CheckResult *result, Stage stage) {
    if (result->is_vision && stage == STAGE_TOKENIZER) return NULL;
    return result->is_vision && stage == STAGE_LOGITS ? "rows" : stage_names[stage];
}

static Found first_finding(const CheckResult *results, size_t count, bool of_faults) {
    for (const CheckResult *r = results; r < results + count; r++) {
        for (Stage stage = 0; stage < N_STAGES; stage++) {
            const Findings *list = of_faults ? &r->stages[stage].faults : &r->stages[stage].doubts;
            if (list->count) return (Found){list->kept, r, stage};
        }
    }
    return (Found){0};
}

Found first_fault(const CheckResult *results, size_t count) {
    return first_finding(results, count, true);
}

Found first_doubt(const CheckResult *results, size_t count) {
    return first_finding(results, count, false);
}

static void print_finding(const char *prefix, const Finding *finding) {
    fputs(prefix, stdout);
    print_escaped(stdout, finding->name, strlen(finding->name));
    fputs(": ", stdout);
    print_escaped(stdout, finding->detail, strlen(finding->detail));
    putchar('\n');
}

static void print_findings(const char *prefix, const Findings *list) {
    const size_t shown = MIN(list->count, cli.verbosity > 0 ? MAX_FINDINGS : FEW_FINDINGS);
    for (size_t i = 0; i < shown; i++) print_finding(prefix, &list->kept[i]);
    if (shown < list->count) printf("%sand %zu more\n", prefix, list->count - shown);
}

/* Each goes on from the stage's count, and ends the line. */

static void describe_tensors(const CheckResult *r) {
    const TensorResult *nearest = NULL;
    for (const TensorResult *t = r->tensors; t < r->tensors + r->n_tensors; t++)
        if (t->error > 0 && (!nearest || t->error / t->limit > nearest->error / nearest->limit))
            nearest = t;
    if (nearest) {
        printf("; worst error %.2g (fresh %s %.2g, limit %.2g) in ", nearest->error,
               nearest->type->name, nearest->fresh_error, nearest->limit);
        print_escaped(stdout, nearest->name, strlen(nearest->name));
    }
    putchar('\n');
    for (size_t i = 0; cli.verbosity > 0 && i < r->n_tensors; i++)
        printf("    %-36s %-7s error %.2e, fresh %.2e, worst block %.2e\n", r->tensors[i].name,
               r->tensors[i].type->name, r->tensors[i].error, r->tensors[i].fresh_error,
               r->tensors[i].worst);
}

static void describe_layers(const CheckResult *r) {
    const LayerResult *nearest = r->layers;
    for (const LayerResult *l = r->layers; l < r->layers + r->n_layers; l++)
        if (l->agreement.nmse / l->agreement.limit >
            nearest->agreement.nmse / nearest->agreement.limit)
            nearest = l;
    if (r->n_layers)
        printf("; worst NMSE %.2g (fresh %.2g, limit %.2g) in %s", nearest->agreement.nmse,
               nearest->agreement.fresh_nmse, nearest->agreement.limit, nearest->name);
    putchar('\n');
    for (size_t i = 0; cli.verbosity > 0 && i < r->n_layers; i++)
        printf("    %-12s NMSE %.2e, fresh %.2e\n", r->layers[i].name, r->layers[i].agreement.nmse,
               r->layers[i].agreement.fresh_nmse);
}

static void describe_logits(const CheckResult *r) {
    const LogitsResult *l = &r->logits;
    printf("; NMSE %.2g (fresh %.2g, limit %.2g) from the %s\n", l->agreement.nmse,
           l->agreement.fresh_nmse, l->agreement.limit,
           l->agreement.with_reference ? "reference" : "checkpoint");
    if (l->are_distributions)
        printf("%21sKL divergence %.2g (fresh %.2g, limit %.2g)\n%21ssame top token %.1f%%; top %d "
               "shared %.1f%%\n",
               "", l->divergence, l->fresh_divergence, l->divergence_limit, "", 100 * l->same_top,
               TOP_K, 100 * l->shared_top_k);
    if (l->agreement.with_reference)
        printf("%21sthe checkpoint itself, run by quern: NMSE %.2g (limit %.2g)\n", "",
               l->agreement.own_nmse, l->agreement.own_limit);
}

static void print_stage(const CheckResult *r, Stage stage) {
    static const struct {
        const char *unit;
        void (*describe)(const CheckResult *r);
    } stages[N_STAGES] = {{"setting", NULL},
                          {"token", NULL},
                          {"tensor", describe_tensors},
                          {"layer", describe_layers},
                          {"position", describe_logits}};
    enum { PASSED, UNSURE, FAILED };
    static const struct {
        const char *word, *color;
    } outcomes[] = {{"ok", "\033[32m"}, {"UNSURE", "\033[33m"}, {"FAILED", "\033[31m"}};
    const StageResult *s = &r->stages[stage];
    const bool color = use_color(stdout);
    const char *name = stage_name(r, stage);
    if (!name) return;
    if (!s->ran) {
        printf("%-12s not run\n", name);
        return;
    }
    int outcome = PASSED;
    if (s->faults.count)
        outcome = FAILED;
    else if (s->doubts.count)
        outcome = UNSURE;
    printf("%-12s %s%-7s%s %zu %s%s", name, color ? outcomes[outcome].color : "",
           outcomes[outcome].word, color ? "\033[0m" : "", s->n_checked, stages[stage].unit,
           s->n_checked == 1 ? "" : "s");
    if (stages[stage].describe)
        stages[stage].describe(r);
    else
        putchar('\n');
    print_findings("    ", &s->faults);
    print_findings("    unsure: ", &s->doubts);
    print_findings("    note: ", &s->notes);
}

static const char *file_with(const Results *results, Found found) {
    return found.result == results->each ? "file" : "vision file";
}

void print_text_report(const Results *results) {
    for (size_t i = 0; cli.verbosity >= 0 && i < results->count; i++) {
        if (i) puts("\nThe vision file:");
        for (Stage stage = 0; stage < N_STAGES; stage++) print_stage(&results->each[i], stage);
    }
    const Found fault = first_fault(results->each, results->count);
    const Found doubt = first_doubt(results->each, results->count);
    if (fault.finding) {
        printf("The %s fails the check. First failure, in %s: ", file_with(results, fault),
               stage_name(fault.result, fault.stage));
        print_finding("", fault.finding);
    } else if (doubt.finding) {
        printf("The check cannot tell whether the %s is sound. In %s: ", file_with(results, doubt),
               stage_name(doubt.result, doubt.stage));
        print_finding("", doubt.finding);
    } else {
        printf("%s faithful to the checkpoint.%s\n",
               results->count > 1 ? "Both files are" : "The file is",
               results->each->omits_tower ? " Its vision tower was not checked." : "");
    }
}
