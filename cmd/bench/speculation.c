#include "speculation.h"

#include <stdlib.h>
#include <string.h>

#include "common/drafting.h"
#include "harness/harness.h"
#include "harness/layouts.h"
#include "harness/records.h"
#include "harness/settings.h"
#include "harness/stats.h"
#include "race.h"

static const char *const drafter_names[] = {"lookup", "model", "both", "corpus", "head", NULL};

static const char *prompts_path, *corpus_path;
static float temperature;
static Imposition imposed;
static Axis drafts, drafters = {.choices = drafter_names};
static Axis least = {.initial = "0", .max = MAX_DRAFT}, most = {.initial = "15", .max = MAX_DRAFT};

static json_t *prompts;
static DraftCorpus corpus;

const Option speculation_options[] = {
    {.heading = "Speculation"},
    {.names = "--prompts",
     .value = "FILE",
     OPT_STRING(&prompts_path),
     .complete = COMPLETE_FILE,
     .help = "time speculation on these prompts, in the place of the tests above"},
    {.names = "-md --model-draft",
     .value = "PATHS",
     OPT_CALL(axis_add_paths, &drafts),
     .complete = COMPLETE_GGUF,
     .help = "draft models, or prediction heads for --drafter head"},
    {.names = "--corpus",
     .value = "FILE",
     OPT_STRING(&corpus_path),
     .complete = COMPLETE_FILE,
     .help = "a text for the corpus drafter, which uses lookup too"},
    {.names = "--drafter",
     LIST_OF(drafters),
     .choices = drafter_names,
     .help = "drafters; by default, all but head that have their inputs"},
    {.names = "--draft-max", LIST_OF(most), .initial = "15", .help = "most tokens in a draft"},
    {.names = "--draft-min", LIST_OF(least), .initial = "0", .help = "fewest tokens in a draft"},
    {.names = "--temp",
     .value = "X",
     OPT_FLOAT(&temperature, 0, 1e6),
     .initial = "0",
     .help = "the temperature; the other settings are those of quern-generate -s 1"},
    {.names = "--acceptance",
     .value = "X",
     OPT_FLOAT(&imposed.rate, 0, 1),
     .help = "make this share of a head's or a model's guesses right, as for random weights"},
    {.names = "--text-ids",
     .value = "N",
     OPT_INT(&imposed.n_ids, 2, INT32_MAX),
     .help = "sample only the first N ids, as a text of common tokens does"},
    {0},
};

static const char *first_own_flag(void) {
    return first_given(CHOICES("--prompts", "-md", "--corpus", "--drafter", "--draft-max",
                               "--draft-min", "--temp", "--acceptance", "--text-ids"));
}

bool speculation_wanted(void) {
    return first_own_flag();
}

static bool is_drafter(const Row *row, const char *name) {
    return !strcmp(row_text(row, "drafter"), name);
}

static QuernStatus add_drafter(json_t *list, const char *name, QuernError *err) {
    const bool has_model =
        !strcmp(name, "model") || !strcmp(name, "both") || (!strcmp(name, "head") && drafts.values);
    if (has_model ? !drafts.values : !strcmp(name, "corpus") && !corpus_path)
        return FAIL(err, QUERN_ERR_ARGUMENT, "--drafter %s: needs %s", name,
                    has_model ? "-md" : "--corpus");
    for (size_t i = 0; i < (has_model ? json_array_size(drafts.values) : 1); i++)
        json_array_append_new(list, json_pack("{ss sO*}", "drafter", name, "draft_filename",
                                              has_model ? json_array_get(drafts.values, i) : NULL));
    return QUERN_OK;
}

static QuernStatus list_drafters(json_t *list, QuernError *err) {
    for (const char *const *name = drafter_names; *name && !drafters.values; name++)
        if (strcmp(*name, "head") != 0) add_drafter(list, *name, NULL);
    for (size_t i = 0; i < json_array_size(drafters.values); i++)
        TRY(add_drafter(list, json_string_value(json_array_get(drafters.values, i)), err));

    bool reads_corpus = false;
    for (size_t i = 0; i < json_array_size(list); i++)
        reads_corpus |= is_drafter(json_array_get(list, i), "corpus");
    if (corpus_path && !reads_corpus)
        return FAIL(err, QUERN_ERR_ARGUMENT, "--corpus: no --drafter uses it");
    if (drafts.values && !sweep_has(list, "draft_filename"))
        return FAIL(err, QUERN_ERR_ARGUMENT, "-md: no --drafter uses it");
    return QUERN_OK;
}

static QuernStatus plan(json_t *rows, const json_t *lengths, QuernError *err) {
    const char *other = first_given(CHOICES("-p", "-pg", "-d", "-embd", "--shape", "--limits",
                                            "--baseline", "--max-regression"));
    if (!prompts_path)
        return FAIL(err, QUERN_ERR_ARGUMENT, "%s: needs --prompts", first_own_flag());
    if (other) return FAIL(err, QUERN_ERR_ARGUMENT, "%s: conflicts with --prompts", other);
    if (corpus_path && !strcmp(corpus_path, "-") && !strcmp(prompts_path, "-"))
        return FAIL(err, QUERN_ERR_ARGUMENT, "--corpus -: the prompts are on standard input too");
    for (size_t i = 0; i < json_array_size(lengths); i++)
        if (json_integer_value(json_array_get(lengths, i)) < 2)
            return FAIL(err, QUERN_ERR_ARGUMENT, "-n: speculation needs at least 2 tokens");
    imposed.has_rate = option_given("--acceptance");
    if (!option_given("-r")) settings.repetitions = 1;

    json_auto_t *list = json_array();
    TRY(list_drafters(list, err));
    TRY(settings_plan(rows, err));
    TRY(sweep_cross(rows, NULL, list, err));
    TRY(sweep_cross(rows, "draft_min", axis_values(&least), err));
    TRY(sweep_cross(rows, "draft_max", axis_values(&most), err));
    TRY(sweep_cross(rows, "n_gen", lengths, err));
    for (size_t i = 0; i < json_array_size(rows); i++)
        row_set_real(json_array_get(rows, i), "temperature", round(1e6 * temperature) / 1e6);
    return QUERN_OK;
}

static QuernStatus add_prompts(const json_t *records, QuernError *err) {
    for (size_t i = 0; i < json_array_size(records); i++) {
        json_t *prompt = json_object_get(json_array_get(records, i), "prompt");
        if (!json_string_length(prompt))
            return FAIL(err, QUERN_ERR_FORMAT, "record %zu: has no text in \"prompt\"", i + 1);
        json_array_append(prompts, prompt);
    }
    return json_array_size(prompts) ? QUERN_OK : FAIL(err, QUERN_ERR_FORMAT, "holds no prompts");
}

static QuernStatus read_inputs(Benchmark *b, QuernError *err) {
    json_auto_t *records = json_array();
    TRY(records_read(records, &b->inputs[b->n_inputs++], prompts_path,
                     "jq -Rc '{prompt: .}' turns lines of text into records", err));
    if (add_prompts(records, err)) return records_blame(prompts_path, err);
    if (!corpus_path) return QUERN_OK;
    TRY(draft_corpus_read(&corpus, corpus_path, err));
    b->inputs[b->n_inputs++] = corpus.id;
    return QUERN_OK;
}

typedef struct Totals {
    Race sum;
    int n_runs, n_looping;
    double worst;
} Totals;

static void add_race(Totals *t, const Race *race) {
    t->n_looping += race->looping;
    if (race->looping || !race->n_tokens) return;
    t->n_runs++;
    t->sum.n_tokens += race->n_tokens;
    t->sum.n_drafted += race->n_drafted;
    t->sum.n_accept += race->n_accept;
    t->sum.seconds += race->seconds;
    t->sum.plain_seconds += race->plain_seconds;
    t->worst = fmin(t->worst, race->plain_seconds / race->seconds);
}

static QuernStatus run_prompts(Totals *t, Engine *engine, const Row *row,
                               const SpeculatorParams *params, QuernError *err) {
    for (size_t i = 0; i < json_array_size(prompts); i++) {
        Race race;
        if (race_run(&race, engine, row, params, imposed, json_array_get(prompts, i), err)) {
            char name[32];
            snprintf(name, sizeof(name), "prompt %zu", i + 1);
            qn_error_prefix(err, name);
            return err->status;
        }
        add_race(t, &race);
    }
    return QUERN_OK;
}

/* Prompts and tokens are the same in every repetition, and are counted once. Drafts are not. */
static void note_totals(Row *row, const Totals *t, const double *speeds) {
    const int n = settings.repetitions;
    row_set_int(row, "n_prompts", t->n_runs / n);
    row_set_int(row, "n_looping", t->n_looping / n);
    if (!t->n_runs) return;
    const Summary speed = summarize(speeds, n);
    json_t *samples = json_array();
    for (int i = 0; i < n; i++) json_array_append_new(samples, json_real(speeds[i]));
    json_object_set_new(row, "samples_ts", samples);
    row_set_int(row, "n_tokens", t->sum.n_tokens / n);
    row_set_int(row, "n_drafted", t->sum.n_drafted / n);
    row_set_int(row, "n_accept", t->sum.n_accept / n);
    row_set_real(row, "plain_ts", (double)t->sum.n_tokens / t->sum.plain_seconds);
    row_set_real(row, "avg_ts", speed.mean);
    row_set_real(row, "stddev_ts", speed.stddev);
    row_set_real(row, "speedup", t->sum.plain_seconds / t->sum.seconds);
    row_set_real(row, "worst_speedup", t->worst);
}

static QuernStatus repeat(Engine *engine, Row *row, const SpeculatorParams *params, double *speeds,
                          QuernError *err) {
    Totals t = {.worst = INFINITY};
    for (int i = 0; i < settings.repetitions; i++) {
        const Race before = t.sum;
        harness_progress("speculation run", i + 1);
        TRY(run_prompts(&t, engine, row, params, err));
        speeds[i] = (double)(t.sum.n_tokens - before.n_tokens) / (t.sum.seconds - before.seconds);
    }
    note_totals(row, &t, speeds);
    return QUERN_OK;
}

static QuernStatus choose_drafters(const Engine *engine, SpeculatorParams *p, const Row *row,
                                   QuernError *err) {
    p->head = is_drafter(row, "head");
    if (p->head) return QUERN_OK;
    p->lookup = !is_drafter(row, "model");
    if (is_drafter(row, "corpus")) {
        TRY(draft_corpus_tokenize(&corpus, p->vocab, err));
        p->corpus = corpus.tokens;
        p->n_corpus = corpus.n_tokens;
    }
    if (!row_text(row, "draft_filename")) return QUERN_OK;
    TRY(check_draft_model(row_text(row, "draft_filename"), p->vocab, err));
    return engine_load_draft(engine, &p->model, row, err);
}

static QuernStatus measure(Engine *engine, Row *row, QuernError *err) {
    QuernVocab *vocab;
    TRY(quern_vocab_open(&vocab, row_text(row, "model_filename"), err));
    SpeculatorParams params = {.context = engine_context_params(row),
                               .vocab = vocab,
                               .least = MIN(row_int(row, "draft_min"), row_int(row, "draft_max")),
                               .most = row_int(row, "draft_max")};
    double *speeds = calloc(settings.repetitions, sizeof(*speeds));
    QuernStatus status = speeds ? choose_drafters(engine, &params, row, err) : FAIL_MEMORY(err);
    if (!status) status = repeat(engine, row, &params, speeds, err);
    free(speeds);
    quern_model_close(params.model);
    quern_vocab_close(vocab);
    return status;
}

static void name_row(char *text, const Row *row, const char *field) {
    (void)field;
    snprintf(text, CELL_SIZE, "drafter %s", row_text(row, "drafter"));
}

static void place(Panel *panels, Row *row) {
    if (isnan(row_real(row, "avg_ts"))) return;
    row_set_text(row, "origin", "quern");
    json_array_append(panels[0].rows, row);
    json_array_append(panels[1].rows, row);
}

int speculation_run(const json_t *lengths) {
    Benchmark benchmark = {
        .sheet = {.layout = &speculation_layout},
        .name = name_row,
        .measure = measure,
        .dimensions = plot_dimensions,
        .panels = {{"Speculation", "tokens per second", "avg_ts", "stddev_ts", NULL},
                   {"Speed-up", "times plain decoding", "speedup", "", NULL}},
        .place = place,
    };
    QuernError err = {0};
    json_auto_t *rows = json_array();
    if (plan(rows, lengths, &err)) return report_usage_error(&err);
    prompts = json_array();
    const int status =
        read_inputs(&benchmark, &err) ? report_error(&err) : harness_run(&benchmark, rows);
    json_decref(prompts);
    draft_corpus_free(&corpus);
    return status;
}
