/* Runs a sweep to its end. A row that fails becomes an error row, and a signal closes the output
 * before it ends the process. */
#pragma once

#include "base/file.h"
#include "engine.h"
#include "plot.h"
#include "sheet.h"

typedef struct Benchmark {
    Sheet sheet;      /* its layout, and which columns were asked for */
    FileId inputs[2]; /* other than models */
    size_t n_inputs;

    /* Names a row's test, for messages. */
    void (*name)(char *text, const Row *row, const char *field);
    /* Adds the results to a row whose model is loaded. */
    QuernStatus (*measure)(Engine *engine, Row *row, QuernError *err);

    const Dimension *dimensions;
    Panel panels[MAX_PANELS];
    /* Appends a row that has run to the rows of the panels that show it. */
    void (*place)(Panel *panels, Row *row);
} Benchmark;

/* Call it before making any JSON value. It makes running out of memory for one end the tool. */
void harness_init(void);

/* Replaces each of the rows with its results, and returns the exit status. */
int harness_run(const Benchmark *benchmark, json_t *rows);

/* Says what the current row is about to do, in a repetition counted from 1 or in none. */
void harness_progress(const char *run, int repetition);
