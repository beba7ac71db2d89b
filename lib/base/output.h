/* Files that appear whole or not at all. */
#pragma once

#include "base/file.h"

/* Whether `path` is "-", or leads to the file that standard output writes. */
bool qn_is_stdout(const char *path);

/* Whether it is a terminal in its usual mode, which would change binary data and obey some. */
bool qn_garbles(int fd);

typedef struct OutputFile OutputFile;

/* Starts a file that replaces `path` when committed. If the process dies first, it leaves no trace
 * where the system has unnamed files, and elsewhere a quern-*.part beside `path`.
 * Fails at once if it could not be written, or if it is one of `inputs`. "-" is standard output. */
QuernStatus qn_output_open(OutputFile **file, const char *path, const FileId *inputs,
                           size_t n_inputs, QuernError *err);

/* The same for a file that only its owner may read, whatever the mode of one that it replaces. */
QuernStatus qn_output_open_private(OutputFile **file, const char *path, QuernError *err);

/* Claims room for the whole file, so that a full disk or a size limit shows before the work. */
QuernStatus qn_output_reserve(OutputFile *file, size_t size, QuernError *err);

/* Not buffered. */
QuernStatus qn_output_write(OutputFile *file, const void *data, size_t size, QuernError *err);
QuernStatus qn_output_commit(OutputFile *file, QuernError *err);

/* Replaces no file until every one of them is safely on the disk. */
QuernStatus qn_output_commit_all(OutputFile *const *files, size_t n_files, QuernError *err);

/* Always the last call; it discards a file that was not committed. Accepts NULL. */
void qn_output_close(OutputFile *file);
