/* Describing failures. Every `err` may be NULL. */
#pragma once

#include "base/common.h"
#include "quern.h"

/* Returns from the calling function if `call` fails. */
#define TRY(call)                                                                                  \
    do {                                                                                           \
        const QuernStatus try_status = (call);                                                     \
        if (try_status) return try_status;                                                         \
    } while (0)

/* Each records a "what: why" message and yields its status, as in `return FAIL(err, ...)`. They are
 * macros so that compilers and analyzers can see that the status is not QUERN_OK. */
#define FAIL(err, status, ...) (qn_error_set(err, status, __VA_ARGS__), (QuernStatus)(status))
#define FAIL_ERRNO(err, ...) (qn_error_set_errno(err, __VA_ARGS__), QUERN_ERR_IO)
#define FAIL_MEMORY(err) FAIL(err, QUERN_ERR_MEMORY, "out of memory")

void qn_error_set(QuernError *err, QuernStatus status, const char *format, ...) PRINTF_LIKE(3, 4);

/* The format gives the "what"; errno gives the "why". */
void qn_error_set_errno(QuernError *err, const char *format, ...) PRINTF_LIKE(2, 3);

/* Adds advice to the failure just recorded. */
void qn_error_hint(QuernError *err, const char *format, ...) PRINTF_LIKE(2, 3);

/* Puts "what: " before the message just recorded. */
void qn_error_prefix(QuernError *err, const char *what);
