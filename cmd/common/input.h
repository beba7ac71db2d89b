/* Text input: a file, or standard input for "-", plain or gzipped. Bytes come as they are. */
#pragma once

#include <stdio.h>

#include "base/file.h"

typedef struct TextInput {
    struct gzFile_s *stream;
    FILE *raw;        /* in its place */
    const char *name; /* for messages */
    FileId id;
    size_t file_size; /* 0 unless it is a regular file with a name */
} TextInput;

/* Whether an input could be opened, for a tool that has slow work to do first. A pipe is not
 * touched. */
QuernStatus input_check(const char *path, QuernError *err);

/* `path` must outlast the input. */
QuernStatus input_open(TextInput *input, const char *path, QuernError *err);

/* For binary data, which may start with gzip's two bytes by chance. */
QuernStatus input_open_raw(TextInput *input, const char *path, QuernError *err);

/* Fills the buffer, unless the text ends first. */
QuernStatus input_read(TextInput *input, void *buffer, size_t capacity, size_t *size,
                       QuernError *err);

/* Reads the rest and terminates it. More than `limit` bytes is an error. Release with free(). */
typedef QuernStatus ReadWhole(TextInput *input, size_t limit, char **text, size_t *size,
                              QuernError *err);

/* For binary data. */
ReadWhole input_read_bytes;

/* For text to be tokenized, which is taken byte for byte. UTF-16 or an archive gets a warning. */
ReadWhole input_read_text;

/* For text to be parsed. It refuses those, and drops a byte-order mark. */
ReadWhole input_read_settings;

/* Accepts a zeroed struct, and one that failed to open. */
void input_close(TextInput *input);
