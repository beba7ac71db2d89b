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

static struct {
    FILE *file;
    const char *path;
    int error;
} log_copy;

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

typedef struct Message {
    const char *color, *label, *text, *hint;
} Message;

static void write_message(FILE *stream, Message m) {
    const bool colored = use_color(stream);
    fprintf(stream, "%squern-%s:%s%s ", colored ? m.color : "", cli.name, m.label,
            colored ? "\033[0m" : "");
    print_escaped(stream, m.text, strlen(m.text));
    fputc('\n', stream);
    if (!*m.hint) return;
    fputs("  ", stream);
    print_escaped(stream, m.hint, strlen(m.hint));
    fputc('\n', stream);
}

static void write_to_log(Message m) {
    if (!log_copy.file) return;
    flockfile(log_copy.file);
    write_message(log_copy.file, m);
    if (fflush(log_copy.file) && !log_copy.error) log_copy.error = errno;
    funlockfile(log_copy.file);
}

static void say(Message m) {
    progress_clear();
    write_message(stderr, m);
    write_to_log(m);
}

static void say_error(const char *text, const char *hint) {
    say((Message){"\033[1;31m", "", text, hint});
}

void report_also_to(FILE *log, const char *path) {
    log_copy.file = log;
    log_copy.path = path;
}

/* Declares `text`, and fills it from the enclosing function's `format, ...`. */
#define FORMAT_MESSAGE(text)                                                                       \
    char text[MESSAGE_SIZE];                                                                       \
    va_list args;                                                                                  \
    va_start(args, format);                                                                        \
    vsnprintf(text, sizeof(text), format, args);                                                   \
    va_end(args)

int report_error(const QuernError *err) {
    say_error(err->message, err->hint);
    return EXIT_FAILED;
}

int report_failure(const char *format, ...) {
    FORMAT_MESSAGE(text);
    say_error(text, "");
    return EXIT_FAILED;
}

static int say_usage(const char *text, const char *hint) {
    char see_help[64];
    snprintf(see_help, sizeof(see_help), "see quern-%s --help", cli.name);
    say_error(text, *hint ? hint : see_help);
    return EXIT_USAGE;
}

int report_usage_error(const QuernError *err) {
    return err->status == QUERN_ERR_MEMORY ? report_error(err) : say_usage(err->message, err->hint);
}

int report_usage(const char *format, ...) {
    FORMAT_MESSAGE(text);
    return say_usage(text, "");
}

int report_usage_hinted(const char *hint, const char *format, ...) {
    FORMAT_MESSAGE(text);
    return say_usage(text, hint);
}

void report_asked(const char *format, ...) {
    FORMAT_MESSAGE(text);
    say((Message){"", "", text, ""});
}

void report_warning(const char *format, ...) {
    if (cli.verbosity < 0) return;
    FORMAT_MESSAGE(text);
    say((Message){"\033[1;33m", " warning:", text, ""});
}

void report_note(const char *format, ...) {
    if (cli.verbosity < 0) return;
    FORMAT_MESSAGE(text);
    const Message note = {"\033[2m", "", text, ""};
    if (cli.verbosity > 0 || isatty(STDERR_FILENO))
        say(note);
    else
        write_to_log(note);
}

void report_detail(const char *format, ...) {
    if (cli.verbosity < 1) return;
    FORMAT_MESSAGE(text);
    say((Message){"\033[2m", "", text, ""});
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
    if (output_errno) status = report_failure("standard output: %s", strerror(output_errno));
    if (!log_copy.file) return status;
    if (fclose(log_copy.file) && !log_copy.error) log_copy.error = errno;
    log_copy.file = NULL;
    if (!log_copy.error) return status;
    return report_failure("%s: %s", log_copy.path, strerror(log_copy.error));
}
