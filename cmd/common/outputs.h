/* Keeping a tool's output off the files that its model is read from. */
#pragma once

#include "base/output.h"
#include "model/source.h"
#include "text/buffer.h"

/* Appends the FileId of each: the model's, its tokenizer's and those of --lora. */
void add_model_files(Buffer *ids, const Source *source);

/* Opens an output that is none of those, nor of `others`. */
QuernStatus open_model_output(OutputFile **file, const char *path, const Source *source,
                              const FileId *others, size_t n_others, QuernError *err);
