/* Telling users what a file is, when it is not what they took it for. */
#pragma once

#include "base/error.h"
#include "base/text.h"

/* If the bytes are of a known kind, fails with "PATH: is KIND, not WANTED". Kinds are spelled as in
 * "a GGUF file" and "JSON text", and the wanted one passes. */
QuernStatus qn_refuse_other_kind(const void *data, size_t size, const char *path,
                                 const char *wanted, QuernError *err);

/* Likewise, but only for what may be text in another form: UTF-16, or an archive. */
QuernStatus qn_refuse_encoded(Text text, const char *path, QuernError *err);
