/* Errors, warnings and notes on standard error, and the check that standard output was written. */
#include "cli/report.h"

#include <errno.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
#include <utf8proc.h>

Cli cli;

static int output_errno;

void print_escaped(FILE *stream, const char *text, size_t size) {
    static const char named[' '] = {['\t'] = 't', ['\n'] = 'n', ['\r'] = 'r'};
    const uint8_t *at = (const uint8_t *)text, *end = at + size;
    while (at < end) {
        int32_t code;
        const ssize_t length = utf8proc_iterate(at, end - at, &code);
        if (length > 0 && utf8proc_category(code) != UTF8PROC_CATEGORY_CC) {
            fwrite(at, 1, length, stream);
            at += length;
        } else if (*at < ' ' && named[*at]) {
            fprintf(stream, "\\%c", named[*at++]);
        } else {
            fprintf(stream, "\\x%02x", *at++);
        }
    }
}

void print_path(const char *path) {
    if (isatty(STDOUT_FILENO))
        print_escaped(stdout, path, strlen(path));
    else
        fputs(path, stdout);
    putchar('\n');
}

bool use_color(FILE *stream) {
    const char *no_color = getenv("NO_COLOR"), *term = getenv("TERM");
    if (no_color && *no_color) return false;
    return isatty(fileno(stream)) && term && strcmp(term, "dumb") != 0;
}

static void say(const char *color, const char *label, const char *message) {
    progress_clear();
    const bool colored = use_color(stderr);
    fprintf(stderr, "%squern-%s:%s%s ", colored ? color : "", cli.name, label,
            colored ? "\033[0m" : "");
    print_escaped(stderr, message, strlen(message));
    fputc('\n', stderr);
}

static void say_error(const char *message, const char *hint) {
    say("\033[1;31m", "", message);
    if (!*hint) return;
    fputs("  ", stderr);
    print_escaped(stderr, hint, strlen(hint));
    fputc('\n', stderr);
}

/* Fills in a QuernError from the enclosing function's `format, ...`. */
#define FORMAT_MESSAGE(err)                                                                        \
    do {                                                                                           \
        va_list args;                                                                              \
        va_start(args, format);                                                                    \
        vsnprintf((err).message, sizeof((err).message), format, args);                             \
        va_end(args);                                                                              \
    } while (0)

int report_error(const QuernError *err) {
    say_error(err->message, err->hint);
    return EXIT_FAILED;
}

int report_failure(const char *format, ...) {
    QuernError err = {0};
    FORMAT_MESSAGE(err);
    return report_error(&err);
}

int report_usage_error(const QuernError *err) {
    if (err->status == QUERN_ERR_MEMORY) return report_error(err);
    QuernError hinted = *err;
    if (!*hinted.hint) qn_error_hint(&hinted, "see quern-%s --help", cli.name);
    report_error(&hinted);
    return EXIT_USAGE;
}

int report_usage(const char *format, ...) {
    QuernError err = {0};
    FORMAT_MESSAGE(err);
    return report_usage_error(&err);
}

void report_warning(const char *format, ...) {
    if (cli.verbosity < 0) return;
    QuernError err;
    FORMAT_MESSAGE(err);
    say("\033[1;33m", " warning:", err.message);
}

void report_note(const char *format, ...) {
    if (cli.verbosity < 0 || (cli.verbosity == 0 && !isatty(STDERR_FILENO))) return;
    QuernError err;
    FORMAT_MESSAGE(err);
    say("\033[2m", "", err.message);
}

void report_detail(const char *format, ...) {
    if (cli.verbosity < 1) return;
    QuernError err;
    FORMAT_MESSAGE(err);
    say("\033[2m", "", err.message);
}

bool flush_output(void) {
    /* After an earlier failure inside printf, errno most likely still holds its cause. */
    if ((fflush(stdout) != 0 || ferror(stdout)) && !output_errno)
        output_errno = errno ? errno : EIO;
    return !output_errno;
}

int finish_output(int status) {
    progress_clear();
    if (flush_output() && fclose(stdout) != 0) output_errno = errno;
    return output_errno ? report_failure("standard output: %s", strerror(output_errno)) : status;
}
