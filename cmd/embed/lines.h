/* The lines of a text, as they arrive. */
#pragma once

#include "base/buffer.h"
#include "common/input.h"

typedef struct Lines {
    TextInput input;
    Buffer buffer;
    size_t start, searched; /* in the buffer: the next line, and how far it has no line feed */
    size_t number;          /* of the latest line, from 1 */
    double file_size;       /* 0 if it is not known */
    const char *separator;  /* if set before the first line, it ends lines in the place of LF */
    bool ended, bytewise;
    FILE *copy; /* gets what is read; not closed with the lines */
    const char *copy_folder;
} Lines;

/* With `prompt`, it never reads past the end of a line, and so cannot take gzip. */
QuernStatus lines_open(Lines *lines, const char *path, bool prompt, QuernError *err);

/* Takes a copy of an argument in the place of a file. An empty one is one empty line. */
QuernStatus lines_of(Lines *lines, const char *name, const char *text, QuernError *err);

/* Before the first line: if the input cannot be opened a second time, starts `copy` in a nameless
 * file in `folder`. The caller closes it, or hands it to lines_replay(). */
QuernStatus lines_keep(Lines *lines, const char *folder, QuernError *err);

/* Reads such a copy from its start, and takes it over. */
void lines_replay(Lines *lines, const char *name, FILE *copy);

/* Gives the next line, without its LF or CRLF or a byte-order mark; *text is NULL after the last.
 * It lasts until the next call, and may be changed. */
QuernStatus lines_next(Lines *lines, char **text, size_t *size, QuernError *err);

/* Puts the name and the latest line's number before a message. */
void lines_blame(const Lines *lines, QuernError *err);

/* The share of the file that has been read; negative if that is not known. */
double lines_progress(const Lines *lines);

void lines_close(Lines *lines);

/* Refuses what is not UTF-8: its vector would mean nothing, and look like any other. */
QuernStatus check_utf8(const char *text, size_t size, QuernError *err);
