/* Everything that a tool says on stderr. Control characters in messages are escaped, so that a
 * file's name or contents can neither break the line nor drive the terminal. */
#pragma once

#include <stdio.h>

#include "base/error.h"

enum { EXIT_OK, EXIT_FAILED, EXIT_USAGE, EXIT_CHECK };

enum { MESSAGE_SIZE = 8192 }; /* room to name a few hundred flags */

typedef struct Cli {
    const char *name; /* "quantize" */
    int verbosity;    /* -1 with -q, 1 with -v */
    bool json;
} Cli;

extern Cli cli;

/* Each prints "quern-NAME: what: why" and returns the exit status: EXIT_FAILED, then EXIT_USAGE. */
int report_error(const QuernError *err);
int report_failure(const char *format, ...) PRINTF_LIKE(1, 2);
int report_usage_error(const QuernError *err);
int report_usage(const char *format, ...) PRINTF_LIKE(1, 2);
int report_usage_hinted(const char *hint, const char *format, ...) PRINTF_LIKE(2, 3);

/* From now on, messages also go to this log, as they would to a terminal. finish_output() closes
 * it. */
void report_also_to(FILE *log, const char *path);

/* From now on, a mapped file that shrinks or cannot be read ends the process with an error. */
void report_lost_pages(void);

/* Always shown: for what a flag asked to be told. */
void report_asked(const char *format, ...) PRINTF_LIKE(1, 2);

/* Shown unless -q. */
void report_warning(const char *format, ...) PRINTF_LIKE(1, 2);

/* Shown with -v, or on a terminal unless -q. */
void report_note(const char *format, ...) PRINTF_LIKE(1, 2);

/* Shown with -v. */
void report_detail(const char *format, ...) PRINTF_LIKE(1, 2);

/* Writes text from outside with C escapes in the place of control characters and invalid UTF-8. */
void print_escaped(FILE *stream, const char *text, size_t size);

/* A line for stdout that scripts get as it is, and a terminal escaped. */
void print_path(const char *path);

/* Whether the stream is a terminal that wants colour. */
bool use_color(FILE *stream);

/* Flushes stdout, and returns false if any write to it has failed. The tool should then stop;
 * tool_main() reports the cause. */
bool flush_output(void);

/* Closes stdout and the log, and returns the exit status, given the tool's own. */
int finish_output(int status);

/* One bar with the time left, drawn only on a terminal and never with -q. Call it as often as you
 * like, from one thread at a time. The clock restarts when the label changes or `done` falls. */
void progress_show(const char *label, double done, double total);

/* Erases the bar. Messages do so themselves; call this before writing results. */
void progress_clear(void);
