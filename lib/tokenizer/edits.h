/* Our pipeline stands in for some of a tokenizer's standard keys. Who changes one of those means it
 * to count, as it does in llama.cpp. So these remove tokenizer.quern.version, and only that: the
 * pipeline stays in the file, unread. */
#pragma once

#include "format/gguf.h"

/* Copies `keys` into `gguf`, for one run. */
QuernStatus qn_override_tokenizer(Gguf *gguf, const Gguf *keys, QuernError *err);

/* For keys that will be stored. Returns the name of the changed key if it removed ours, or NULL. */
const char *qn_honour_tokenizer_edits(Gguf *edited, const Gguf *old);
