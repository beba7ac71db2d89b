#include "base/error.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

void qn_error_set(QuernError *err, QuernStatus status, const char *format, ...) {
    if (!err) return;
    va_list args;
    va_start(args, format);
    vsnprintf(err->message, sizeof(err->message), format, args);
    va_end(args);
    err->status = status;
    err->hint[0] = '\0';
}

void qn_error_set_errno(QuernError *err, const char *format, ...) {
    if (!err) return;
    const int cause = errno;
    char what[sizeof(err->message)];
    va_list args;
    va_start(args, format);
    vsnprintf(what, sizeof(what), format, args);
    va_end(args);
    qn_error_set(err, QUERN_ERR_IO, "%s: %s", what, strerror(cause));
}

void qn_error_hint(QuernError *err, const char *format, ...) {
    if (!err) return;
    va_list args;
    va_start(args, format);
    vsnprintf(err->hint, sizeof(err->hint), format, args);
    va_end(args);
}

void qn_error_prefix(QuernError *err, const char *what) {
    if (!err) return;
    const QuernError inner = *err;
    qn_error_set(err, inner.status, "%s: %s", what, inner.message);
    memcpy(err->hint, inner.hint, sizeof(err->hint));
}
