/* What requests hold, and the bound on it. Bodies, JSON values, prompts, pictures, grammars,
 * results and replies are charged to a request's account. What it takes to parse and tokenize a
 * body is gone again before the request waits for anything, so that is bounded by how many bytes
 * are read at once. */
#pragma once

#include "http.h"

/* Call it once, before the first request. */
void memory_start(size_t limit, size_t max_body);

void memory_open(Request *r);
void memory_close(Request *r);

/* Charges the JSON values that this thread makes to a request, or with NULL to none. */
void memory_charge_json(Request *r);

/* Waits until a body of this size may be read. To end that again does nothing. */
void memory_begin_reading(Request *r, size_t size);
void memory_end_reading(Request *r);

/* Waits until a grammar may be compiled. A short one can take far more space than its text. */
void memory_begin_compiling(void);
void memory_end_compiling(void);

/* Waits until a picture may be decoded, so that a burst of them takes turns and is not refused. The
 * request has been read by then. */
void memory_begin_decoding(Request *r);
void memory_end_decoding(void);

/* A route sees a refused charge only as a lack of memory. This puts the real cause in its place. */
QuernStatus memory_outcome(Request *r, QuernStatus status, QuernError *err);
