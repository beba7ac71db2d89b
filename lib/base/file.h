/* Files that are read through a mapping, and files that appear whole or not at all. */
#pragma once

#include <limits.h>
#include <sys/types.h>

#include "base/error.h"

/* Formats a path into PATH_MAX bytes, and fails rather than cut it short. */
QuernStatus qn_path(char *path, QuernError *err, const char *format, ...) PRINTF_LIKE(3, 4);

/* Whether a path from a file or a server is relative, and has no empty, "." or ".." part. */
bool qn_path_stays_inside(const char *path);

/* Names a file whatever path, symbolic link or hard link leads to it. */
typedef struct FileId {
    dev_t device;
    ino_t inode;
} FileId;

/* Returns false if `path` leads to nothing. */
bool qn_file_id(FileId *id, const char *path);

typedef struct MappedFile {
    const uint8_t *data; /* NULL for an empty file */
    size_t size;
    FileId id;
} MappedFile;

/* Maps a regular file read-only. */
QuernStatus qn_file_map(MappedFile *file, const char *path, QuernError *err);

/* Accepts a zeroed struct. */
void qn_file_unmap(MappedFile *file);

/* Stops counting part of a mapped file against this process's memory. It stays readable. */
void qn_file_release(const void *mapped, size_t size);

/* Whether `path` is "-", or leads to the file that standard output writes. */
bool qn_is_stdout(const char *path);

typedef struct OutputFile OutputFile;

/* Starts a file that replaces `path` when committed, and leaves no trace if the process dies first.
 * Fails at once if it could not be written, or if it is one of `inputs`. "-" is standard output. */
QuernStatus qn_output_open(OutputFile **file, const char *path, const FileId *inputs,
                           size_t n_inputs, QuernError *err);

/* Claims room for the whole file, so that a full disk or a size limit shows before the work. */
QuernStatus qn_output_reserve(OutputFile *file, size_t size, QuernError *err);

/* Whether it is a pipe, a device or standard output. Any other output can go back to its start, to
 * write a header again. */
bool qn_output_is_stream(const OutputFile *file);
QuernStatus qn_output_rewind(OutputFile *file, QuernError *err);

/* Not buffered. */
QuernStatus qn_output_write(OutputFile *file, const void *data, size_t size, QuernError *err);
QuernStatus qn_output_commit(OutputFile *file, QuernError *err);

/* Replaces no file until every one of them is safely on the disk. */
QuernStatus qn_output_commit_all(OutputFile *const *files, size_t n_files, QuernError *err);

/* Always the last call; it discards a file that was not committed. Accepts NULL. */
void qn_output_close(OutputFile *file);
