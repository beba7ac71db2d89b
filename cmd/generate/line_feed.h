/* The lines of a file or a pipe, plain or gzipped, for a caller that has other work while there are
 * none. zlib's own reader would wait until its buffer is full. */
#pragma once

#include <zlib.h>

#include "base/buffer.h"
#include "base/error.h"
#include "base/text.h"

enum { FEED_READ_SIZE = 1 << 16 };

typedef struct LineFeed {
    const char *name;               /* for messages */
    size_t number;                  /* of the latest line, from 1 */
    bool ended;                     /* there will be no more lines */
    size_t file_size, n_bytes_read; /* the first is 0 for a pipe */

    int fd;
    size_t max_line;
    enum { FEED_UNKNOWN, FEED_PLAIN, FEED_GZIP } encoding;
    z_stream zip; /* its input lies in `raw`, whatever the encoding */
    uint8_t raw[FEED_READ_SIZE];
    bool at_eof, in_member, has_more; /* of the file, of gzip's, and of inflate()'s output */

    Buffer text;
    size_t start, searched; /* in the text: the next line, and how far it has no end */
    bool after_cr;
    bool too_long; /* the next line is, and its start is gone */
} LineFeed;

/* "-" is standard input. Close the feed even after a failure. */
QuernStatus feed_open(LineFeed *feed, const char *path, size_t max_line, QuernError *err);
void feed_close(LineFeed *feed);

/* Gives the next line, less its LF, CRLF or CR and any byte-order mark, until the next call. Its
 * data is NULL at the end, or without `wait` if it has yet to arrive. A line of over `max_line`
 * bytes gives QUERN_ERR_FULL and is passed over. Any other failure ends the feed. */
QuernStatus feed_next(LineFeed *feed, bool wait, Text *line, QuernError *err);

/* About what share of a file has been given out. */
double feed_progress(const LineFeed *feed);
