/* What a model is given to continue. Whatever checks, copies or compares prompts does it here, and
 * so need not know what one is made of. */
#pragma once

#include "graph/graph.h"
#include "run/tile_span.h"

struct StateFile;

/* It is passed by value, and borrows its ids and spans unless it says otherwise. */
typedef struct Prompt {
    int32_t *ids;
    int32_t length;  /* the positions that it takes in a context */
    int32_t n_input; /* of an encoder-decoder's whole text, those that the encoder reads; or 0 */

    /* The tiles of its pictures, in order. Their positions have a placeholder's id. Each starts
     * within the prompt, but the last may have been cut short. */
    TileSpan *spans;
    int32_t n_spans;
} Prompt;

/* The text of a saved file, which it borrows. */
Prompt qn_prompt_of_file(const struct StateFile *file);

/* The first refuses an empty prompt, and needs no model. The second refuses that too, an id outside
 * the vocabulary, and with QUERN_ERR_FULL a prompt that is longer than the context. */
QuernStatus qn_prompt_check_not_empty(Prompt prompt, QuernError *err);
QuernStatus qn_prompt_check(Prompt prompt, int32_t vocab_size, int32_t context_length,
                            QuernError *err);

/* Makes a prompt that owns its ids into an encoder-decoder's text, and leaves that of any other
 * model alone. It ends the input and starts the answer, unless the prompt has done both. In that
 * case it drops a last end token, which a tokenizer puts after any text. */
QuernStatus qn_prompt_start_answer(Prompt *prompt, const Graph *graph, QuernError *err);

/* Its first `length` positions, which it must have. Nothing is copied. */
Prompt qn_prompt_prefix(Prompt prompt, int32_t length);

/* The length of the longest common prefix: as much of the KV cache as one can reuse for the other.
 * An encoder's input counts only whole, and so does a two-way tile. */
int32_t qn_prompt_common(Prompt a, Prompt b);

/* The first span that ends after a position; NULL if there is none. */
const TileSpan *qn_prompt_next_span(Prompt prompt, int32_t position);

/* The greatest length, up to this one, at which reading can halt or go on: not in a two-way tile.
 */
int32_t qn_prompt_boundary(Prompt prompt, int32_t length);

/* The least length, from this one up, that splits no picture from its tiles or its marks. */
int32_t qn_prompt_past_picture(Prompt prompt, int32_t length);

/* What RoPE adds to the position of a token that comes after so many others. A tile with axes takes
 * only as many positions as its longer side. */
int32_t qn_prompt_rope_offset(Prompt prompt, int32_t position);

/* Removes `count` positions from `first` on, in place. They must split no tile. */
void qn_prompt_remove(Prompt *prompt, int32_t first, int32_t count);

/* The memory that a copy takes. */
size_t qn_prompt_bytes(Prompt prompt);

/* The copy owns its ids. After a failure it is empty. */
QuernStatus qn_prompt_copy(Prompt *copy, Prompt prompt, QuernError *err);

/* These two are for a prompt that owns its ids. The first makes room for it to grow to `length`
 * positions, and the second leaves it empty. */
QuernStatus qn_prompt_reserve(Prompt *prompt, int32_t length, QuernError *err);
void qn_prompt_free(Prompt *prompt);
