#include "harness.h"

#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#include "base/output.h"
#include "base/thread.h"
#include "common/fetch.h"
#include "common/flags.h"
#include "common/outputs.h"
#include "model/source/source.h"
#include "settings.h"

/* The lock covers all output, which the thread that waits for signals may have to finish. */
static struct {
    pthread_mutex_t lock;
    bool open;
    Sheet sheets[2];
    OutputFile *plot;
    size_t row, n_rows;
    sigset_t signals;
} run = {.lock = PTHREAD_MUTEX_INITIALIZER};

static void *allocate_or_exit(size_t size) {
    void *memory = malloc(size);
    if (!memory) _exit(report_failure("out of memory"));
    return memory;
}

void harness_init(void) {
    json_set_alloc_funcs(allocate_or_exit, free);
}

static void close_output(void) {
    progress_clear();
    for (size_t i = 0; run.open && i < COUNT(run.sheets); i++) sheet_end(&run.sheets[i]);
    run.open = false;
    qn_output_close(run.plot);
    run.plot = NULL;
}

/* One pass of a large model can take minutes, so the measuring thread is not asked to stop. */
static void *await_signal(void *unused) {
    int number;
    if (sigwait(&run.signals, &number)) return unused;
    pthread_sigmask(SIG_UNBLOCK, &run.signals, NULL); /* a second one needs no lock */
    pthread_mutex_lock(&run.lock);
    close_output();
    raise(number);
    _exit(128 + number); /* process 1 outlives the signal */
}

static QuernStatus watch_signals(QuernError *err) {
    static const int numbers[] = {SIGINT, SIGTERM, SIGHUP};
    sigemptyset(&run.signals);
    for (size_t i = 0; i < COUNT(numbers); i++) {
        struct sigaction action;
        if (!sigaction(numbers[i], NULL, &action) && action.sa_handler != SIG_IGN)
            sigaddset(&run.signals, numbers[i]);
    }
    pthread_sigmask(SIG_BLOCK, &run.signals, NULL);
    pthread_t thread;
    if (qn_thread_start(&thread, await_signal, NULL))
        return FAIL(err, QUERN_ERR_MEMORY, "cannot start a thread");
    pthread_detach(thread);
    return QUERN_OK;
}

void harness_progress(const char *what, int repetition) {
    pthread_mutex_lock(&run.lock);
    if (settings.progress) {
        char count[32] = "";
        if (repetition) snprintf(count, sizeof(count), " %d/%d", repetition, settings.repetitions);
        report_asked("benchmark %zu/%zu: %s%s", run.row + 1, run.n_rows, what, count);
    } else if (settings.format != FORMAT_JSON || !isatty(STDOUT_FILENO)) {
        /* That format leaves the cursor on a line of its own text. */
        const double part = repetition ? (repetition - 1.0) / settings.repetitions : 0;
        progress_show("measuring", (double)run.row + part, (double)run.n_rows);
    }
    pthread_mutex_unlock(&run.lock);
}

/* Downloads come before the output starts. Returns false on bad usage, which it has reported. */
static bool fetch_models(const json_t *rows) {
    char *path = NULL;
    int status = EXIT_OK;
    for (size_t i = 0; i < json_array_size(rows) && status != EXIT_USAGE; i++) {
        Row *row = json_array_get(rows, i);
        if (!row_text(row, "repo")) continue;
        const Row *before = json_array_get(rows, i - 1);
        if (!rows_agree(row, before, "repo") || !rows_same(row, before, "repo_file")) {
            free(path);
            path = NULL;
            status = fetch_model_file(&path, row_text(row, "repo"), row_text(row, "repo_file"));
        }
        row_set_text(row, status ? "error" : "model_filename",
                     status ? "could not be fetched" : path);
    }
    free(path);
    return status != EXIT_USAGE;
}

static void find_tower(Row *row) {
    const char *model = row_text(row, "model_filename");
    if (qn_checkpoint_has_tower(model)) {
        row_set_text(row, "mmproj_filename", model);
    } else if (row_text(row, "repo")) {
        const HubParams params = {
            .kind = HUB_GGUF, .file = row_text(row, "repo_file"), .tower = true};
        char *path = NULL;
        if (fetch_model_as(&path, row_text(row, "repo"), params))
            row_set_text(row, "error", "its vision file could not be fetched");
        else if (*path)
            row_set_text(row, "mmproj_filename", path);
        free(path);
    }
}

/* For pictures without --mmproj: a folder's own, or the file beside a model on the hub. */
static void find_towers(const json_t *rows) {
    for (size_t i = 0; i < json_array_size(rows); i++) {
        Row *row = json_array_get(rows, i);
        if (!row_int(row, "image_width") || row_text(row, "mmproj_filename") ||
            row_text(row, "error"))
            continue;
        const Row *before = json_array_get(rows, i - 1);
        if (rows_agree(row, before, "model_filename") && row_text(before, "mmproj_filename"))
            row_set_text(row, "mmproj_filename", row_text(before, "mmproj_filename"));
        else
            find_tower(row);
    }
}

static bool is_file(const char *path, FileId id) {
    struct stat s;
    return !stat(path, &s) && s.st_dev == id.device && s.st_ino == id.inode;
}

/* Whether a model, sound or not, is or has the file at `path`. */
static bool model_has_file(const char *model, const char *path) {
    struct stat s;
    bool found = !stat(model, &s) && is_file(path, file_id_of(&s));
    Source *source;
    if (qn_source_open(&source, model, 0, NULL)) return found;
    Buffer ids = {0};
    add_model_files(&ids, source);
    for (size_t i = 0; i < BUFFER_COUNT(ids, FileId); i++)
        found |= is_file(path, ((const FileId *)ids.data)[i]);
    free(ids.data);
    qn_source_close(source);
    return found;
}

static bool models_have_file(const json_t *rows, const char *field, const char *path) {
    for (size_t i = 0; i < json_array_size(rows); i++) {
        const Row *row = json_array_get(rows, i);
        if (!row_text(row, field) || (i && rows_agree(row, json_array_get(rows, i - 1), field)))
            continue;
        if (model_has_file(row_text(row, field), path)) return true;
    }
    return false;
}

static QuernStatus open_plot(const Benchmark *b, const json_t *rows, QuernError *err) {
    if (models_have_file(rows, "model_filename", settings.plot) ||
        models_have_file(rows, "draft_filename", settings.plot) ||
        models_have_file(rows, "mmproj_filename", settings.plot))
        return FAIL(err, QUERN_ERR_ARGUMENT, "%s: is also an input", settings.plot);
    return qn_output_open(&run.plot, settings.plot, b->inputs, b->n_inputs, err);
}

/* A sweep with no result leaves an older picture alone. */
static QuernStatus write_plot(const Benchmark *b, const json_t *rows, QuernError *err) {
    json_auto_t *lists = json_array();
    Panel panels[MAX_PANELS];
    for (int i = 0; i < MAX_PANELS; i++) {
        panels[i] = b->panels[i];
        panels[i].rows = json_array();
        json_array_append_new(lists, panels[i].rows);
    }
    char caption[LABEL_SIZE] = "";
    for (size_t i = 0; i < json_array_size(rows); i++) {
        Row *row = json_array_get(rows, i);
        if (row_text(row, "error")) continue;
        b->place(panels, row);
        snprintf(caption, sizeof(caption),
                 settings.repetitions > 1 ? "%s · %s · mean and standard deviation of %d runs"
                                          : "%s · %s · %d run",
                 row_text(row, "program"), row_text(row, "cpu_info"), settings.repetitions);
    }
    if (!*caption) return QUERN_OK;

    char *svg = NULL;
    size_t size;
    FILE *out = open_memstream(&svg, &size);
    if (!out) return FAIL_MEMORY(err);
    const bool drawn = plot_write(out, panels, b->dimensions, caption);
    const QuernStatus status =
        fclose(out) || !drawn ? FAIL_MEMORY(err) : qn_output_write(run.plot, svg, size, err);
    free(svg);
    return status ? status : qn_output_commit(run.plot, err);
}

static QuernStatus run_row(const Benchmark *b, Engine *engine, Row *row, QuernError *err) {
    char text[CELL_SIZE];
    const time_t now = time(NULL);
    strftime(text, sizeof(text), "%FT%TZ", gmtime(&now));
    row_set_text(row, "test_time", text);
    if (row_text(row, "error")) return QUERN_OK;

    harness_progress("starting", 0);
    TRY(check_cache_type("-ctk", row_text(row, "type_k"), err));
    TRY(check_cache_type("-ctv", row_text(row, "type_v"), err));
    TRY(engine_load(engine, row, err));
    if (settings.delay) sleep((unsigned)settings.delay);
    const QuernStatus status = b->measure(engine, row, err);
    if (status) {
        engine_stop(engine);
        b->name(text, row, NULL);
        qn_error_prefix(err, text);
    }
    return status;
}

/* Returns whether the row has results. */
static bool add_row(const Benchmark *b, Engine *engine, json_t *rows) {
    QuernError err = {0};
    Row *row = json_copy(json_array_get(rows, run.row));
    const QuernStatus status = run_row(b, engine, row, &err);
    if (status) row_set_text(row, "error", err.message);

    pthread_mutex_lock(&run.lock);
    progress_clear();
    json_array_set_new(rows, run.row, row);
    if (status && !(run.row && rows_agree(row, json_array_get(rows, run.row - 1), "error")))
        report_error(&err);
    for (size_t i = 0; i < COUNT(run.sheets); i++) sheet_add(&run.sheets[i], row);
    pthread_mutex_unlock(&run.lock);
    return !row_text(row, "error");
}

static void open_sheets(const Benchmark *b, const json_t *rows) {
    pthread_mutex_lock(&run.lock);
    for (size_t i = 0; i < COUNT(run.sheets); i++) {
        Sheet *sheet = &run.sheets[i];
        *sheet = b->sheet;
        sheet->format = (Format)(i ? settings.error_format : settings.format);
        sheet->out = i ? stderr : stdout;
        sheet->extra = settings.extra_fields;
        sheet->plan = rows;
        sheet_begin(sheet);
    }
    run.open = true;
    pthread_mutex_unlock(&run.lock);
}

int harness_run(const Benchmark *b, json_t *rows) {
    QuernError err = {0};
    set_priority();
    if (!fetch_models(rows)) return EXIT_USAGE;
    find_towers(rows);
    if (watch_signals(&err) || (settings.plot && open_plot(b, rows, &err)))
        return report_error(&err);
    open_sheets(b, rows);

    int status = EXIT_OK;
    Engine engine = {0};
    for (run.n_rows = json_array_size(rows); run.row < run.n_rows && flush_output(); run.row++)
        if (!add_row(b, &engine, rows)) status = EXIT_FAILED;
    engine_free(&engine);

    pthread_mutex_lock(&run.lock);
    if (run.plot && run.row == run.n_rows && write_plot(b, rows, &err)) status = report_error(&err);
    close_output();
    pthread_mutex_unlock(&run.lock);
    return status;
}
