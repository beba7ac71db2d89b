/* The prompt that asks a code model for what goes between two texts. */
#pragma once

#include "tokenizer/tokens.h"

/* Part of another file, shown for context. */
typedef struct InfillChunk {
    Text name, text;
} InfillChunk;

/* Any text may be empty, and the spelling of a control token in one stays text. */
typedef struct Infill {
    Text prefix, suffix;
    Text line; /* goes on from the prefix, up to the cursor */
    const InfillChunk *chunks;
    size_t n_chunks;
    bool suffix_first;
    size_t room;   /* the most tokens in all */
    size_t window; /* the most of them for the prefix, the line and the suffix */
} Infill;

/* Fails, with QUERN_ERR_UNSUPPORTED, if the vocabulary lacks one of the three needed tokens. */
QuernStatus qn_infill_check(const QuernVocab *vocab, QuernError *err);

/* To fit, it keeps the text nearest the cursor, three parts before it to one after, and then the
 * last chunks that have room. *trimmed says whether anything was left out. Free *ids. */
QuernStatus qn_infill_prompt(const QuernVocab *vocab, const Infill *infill, int32_t **ids,
                             size_t *n_ids, bool *trimmed, QuernError *err);
