/* The results of quern-perplexity: llama-perplexity's closing lines, a table, or JSON. */
#include "results.h"

#include <string.h>

#include "base/math.h"
#include "cli/escape.h"
#include "cli/json_out.h"
#include "cli/report.h"

SizeUnit size_unit(double bytes) {
    static const SizeUnit units[] = {{"kB", 1e3}, {"MB", 1e6}, {"GB", 1e9}};
    size_t i = COUNT(units) - 1;
    while (i && bytes < units[i].bytes) i--;
    return units[i];
}

static double percentile_named(const Scores *s, double percent) {
    int i = 0;
    while (qn_percentiles[i] > percent) i++;
    return s->percentiles[i];
}

static json_t *percentiles_json(const double *percents, const double *values, int count) {
    json_t *object = json_object();
    for (int i = count - 1; i >= 0; i--) {
        char name[16];
        snprintf(name, sizeof(name), "%g", percents[i]);
        object_add(&object, name, json_real(values[i]));
    }
    return object;
}

static json_t *comparison_json(const Scores *s) {
    json_t *percentiles = percentiles_json(qn_percentiles, s->percentiles, N_PERCENTILES);
    json_t *changes =
        percentiles_json(qn_change_percentiles, s->change_percentiles, N_CHANGE_PERCENTILES);
    return json_pack(
        "{sf sf sf sf sf sf so sf sf sf sf so sf}", "base_ppl", s->base_perplexity.value,
        "base_ppl_error", s->base_perplexity.error, "ln_ppl_ratio", s->log_ratio.value,
        "ln_ppl_ratio_error", s->log_ratio.error, "kld_mean", s->divergence.value, "kld_error",
        s->divergence.error, "kld_percentiles", percentiles, "same_top", s->same_top.value,
        "same_top_error", s->same_top.error, "delta_p_mean", s->change.value, "delta_p_rms",
        s->rms_change.value, "delta_p_percentiles", changes, "ln_ppl_correlation", s->correlation);
}

static json_t *result_json(const Result *r, bool against_base) {
    const Scores *s = &r->scores;
    json_t *object =
        json_pack("{so sI sI sI sf si si sI sf sf}", "model", json_text(r->model), "model_size",
                  (json_int_t)r->bytes, "file_size", (json_int_t)r->file_bytes, "n_params",
                  (json_int_t)r->n_weights, "bpw", bits_per_weight(r), "n_ctx", r->context,
                  "n_chunks", r->n_chunks, "n_scored", (json_int_t)s->count, "ppl",
                  s->perplexity.value, "ppl_error", s->perplexity.error);
    if (!against_base || !json_object_update_new(object, comparison_json(s))) return object;
    json_decref(object);
    return NULL;
}

static void print_estimate(const char *label, Estimate e) {
    printf("%s: %10.6f ± %10.6f\n", label, e.value, e.error);
}

/* Prints the start of a line. */
static void print_percentile(double percent, const char *quantity) {
    char number[16];
    snprintf(number, sizeof(number), "%4.1f%%", percent);
    const char *label = number;
    if (percent == 100) label = "Maximum";
    if (percent == 50) label = "Median";
    if (percent == 0) label = "Minimum";
    printf("%-7s %s: ", label, quantity);
}

/* Scripts look for llama-perplexity's labels, so these are spaced as its are. */
static void print_comparison(const Scores *s) {
    const double ratio = qn_exp(s->log_ratio.value);
    puts("====== Perplexity statistics ======");
    print_estimate("Mean PPL(Q)                   ", s->perplexity);
    print_estimate("Mean PPL(base)                ", s->base_perplexity);
    printf("Cor(ln(PPL(Q)), ln(PPL(base))): %6.2f%%\n", 100 * s->correlation);
    print_estimate("Mean ln(PPL(Q)/PPL(base))     ", s->log_ratio);
    print_estimate("Mean PPL(Q)/PPL(base)         ", (Estimate){ratio, ratio * s->log_ratio.error});
    print_estimate("Mean PPL(Q)-PPL(base)         ", s->difference);

    puts("\n====== KL divergence statistics ======");
    print_estimate("Mean    KLD", s->divergence);
    for (int i = 0; i < N_PERCENTILES; i++) {
        print_percentile(qn_percentiles[i], "KLD");
        printf("%10.6f\n", s->percentiles[i]);
    }

    puts("\n====== Token probability statistics ======");
    printf("Mean    Δp: %6.3f ± %5.3f %%\n", 100 * s->change.value, 100 * s->change.error);
    for (int i = 0; i < N_CHANGE_PERCENTILES; i++) {
        print_percentile(qn_change_percentiles[i], "Δp");
        printf("%6.3f%%\n", 100 * s->change_percentiles[i]);
    }
    printf("RMS Δp    : %6.3f ± %5.3f %%\n", 100 * s->rms_change.value, 100 * s->rms_change.error);
    printf("Same top p: %6.3f ± %5.3f %%\n", 100 * s->same_top.value, 100 * s->same_top.error);
}

void print_running(const Chunks *chunks, int32_t index, Estimate loss, RunningStyle style) {
    const double perplexity = qn_exp(loss.value);
    if (style == RUNNING_LIST)
        printf("[%d]%.4f,%s", index + 1, perplexity, index + 1 == chunks->count ? "\n" : "");
    else if (chunks->stride)
        printf("%8zu  %.4f\n", chunk_start(chunks, index), perplexity);
    else
        printf("%8zu  %.4f  %f  %f\n", chunk_start(chunks, index), perplexity, loss.value,
               loss.error);
}

int name_width(const char *name) {
    const int width = write_escaped(NULL, name, SYNTAX_MARKDOWN);
    return MAX(width, (int)strlen("model"));
}

void print_name_cell(const char *name, int width) {
    printf("| ");
    const int used = write_escaped(stdout, name, SYNTAX_MARKDOWN);
    printf("%*s |", width - used, "");
}

void print_table_head(const TableColumn *columns, size_t n_columns, int width) {
    print_name_cell("model", width);
    for (size_t c = 0; c < n_columns; c++) printf(" %*s |", columns[c].width, columns[c].title);
    printf("\n| ");
    for (int i = 0; i < width; i++) putchar('-');
    for (size_t c = 0; c < n_columns; c++)
        printf(" | %.*s:", columns[c].width - 1, "--------------------");
    puts(" |");
}

static void print_table(const Result *results, size_t count, bool against_base) {
    static const TableColumn columns[] = {
        {"MiB", 9},     {"PPL", 19},    {"PPL / base", 10}, {"mean KLD", 19}, {"median KLD", 10},
        {"99% KLD", 9}, {"max KLD", 9}, {"same top", 8},    {"file size", 9}, {"bits/weight", 11}};
    int width = 0;
    for (size_t i = 0; i < count; i++) width = MAX(width, name_width(results[i].model));
    print_table_head(columns, against_base ? COUNT(columns) : 2, width);

    for (const Result *r = results; r < results + count; r++) {
        const Scores *s = &r->scores;
        print_name_cell(r->model, width);
        printf(" %9.2f | %9.4f ± %7.4f |", (double)r->bytes / 0x1p20, s->perplexity.value,
               s->perplexity.error);
        const SizeUnit unit = size_unit((double)r->file_bytes);
        if (against_base)
            printf(
                " %10.4f | %8.6f ± %8.6f | %10.6f | %9.6f | %9.6f | %7.2f%% | %6.2f %s | %11.2f |",
                qn_exp(s->log_ratio.value), s->divergence.value, s->divergence.error,
                percentile_named(s, 50), percentile_named(s, 99), percentile_named(s, 100),
                100 * s->same_top.value, (double)r->file_bytes / unit.bytes, unit.name,
                bits_per_weight(r));
        putchar('\n');
    }
}

QuernStatus print_results(const Result *results, size_t count, bool against_base, bool as_table,
                          QuernError *err) {
    if (cli.json) {
        for (size_t i = 0; i < count; i++)
            TRY(print_json(result_json(&results[i], against_base), err));
    } else if (count && as_table) {
        print_table(results, count, against_base);
    } else if (count) {
        const Scores *s = &results->scores;
        if (against_base) print_comparison(s);
        printf("Final estimate: PPL = %.4f +/- %.5f\n", s->perplexity.value, s->perplexity.error);
    }
    return QUERN_OK;
}
