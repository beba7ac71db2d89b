/* Keeping a tool's output off the files that its model is read from. */
#pragma once

#include "base/buffer.h"
#include "base/output.h"
#include "model/source/source.h"

/* Whether it is standard output, a pipe or a device, rather than a file that appears at the end. */
bool names_stream(const char *path);

/* Whether an output could be written, for a tool that has slow work to do before it can open one.
 * A stream is not touched. */
QuernStatus check_output(const char *path, QuernError *err);

/* Whether two paths lead to one file, which need not exist yet. */
bool same_place(const char *a, const char *b);

/* Whether the name is just one of these words, in any case, and so is meant as a format or a type.
 */
bool is_one_of(const char *path, const char *const *words);

/* Appends the FileId of each: the model's, its tokenizer's and those of --lora. */
void add_model_files(Buffer *ids, const Source *source);

/* Opens an output that is none of those, nor of `others`. */
QuernStatus open_model_output(OutputFile **file, const char *path, const Source *source,
                              const FileId *others, size_t n_others, QuernError *err);
