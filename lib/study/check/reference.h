/* The prompt of a check, and what another program computed for it. */
#pragma once

#include "format/npy.h"
#include "study/check/stages.h"

/* Floats for the last `count` positions of the prompt. */
typedef struct Rows {
    const WeightType *type;
    const uint8_t *data; /* NULL if there are none */
    int32_t count, width;
} Rows;

enum { MAX_REFERENCE_FILES = 4, N_REFERENCE_KINDS = 3 };

typedef struct Reference {
    int32_t *tokens;
    int32_t n_tokens;
    int32_t n_input; /* of those, an encoder-decoder's input, which has no logits */

    Rows logits;
    /* As transformers has them: each layer's input, and the last one's output after the final norm.
     * Each is for every position. There may be that last one alone. */
    Rows states;
    int32_t n_states;

    double noise; /* from the precision that they were computed in */

    MappedFile files[MAX_REFERENCE_FILES + 1];
    void *inflated[MAX_REFERENCE_FILES][N_REFERENCE_KINDS];
} Reference;

/* Fills a zeroed struct, and checks that the arrays fit the checkpoint. Close it even on failure.
 */
QuernStatus qn_reference_open(Reference *reference, const Check *c, QuernError *err);
void qn_reference_close(Reference *reference);

/* Each returns false if the reference lacks those values. */
bool qn_reference_logits(const Reference *reference, int32_t position, float *row);
bool qn_reference_state(const Reference *reference, int index, int n_layers, int32_t position,
                        float *row);

/* Makes the prompt of the checkpoint's vocabulary: the text if there is one, or else our own. */
QuernStatus qn_make_prompt(Reference *reference, const Check *c, const Graph *graph,
                           int32_t context_length, QuernError *err);

/* An encoder takes its prompt in one pass, which gives this many rows of output. */
enum { MAX_ENCODER_PROMPT = 128 };
