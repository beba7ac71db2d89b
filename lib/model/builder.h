/* What a forward pass is written with. It names tensors by role; they have been checked against the
 * family's table by then, and one that the model lacks comes back as 0, which ops take as none. */
#pragma once

#include "model/family.h"
#include "model/source.h"

struct Builder {
    Graph *g;
    const Hyper *h;
    int layer; /* the one being built, or -1 */
    const Source *source;
    struct Binding *bindings;
};

typedef struct LinearPart LinearPart;

/* A role is looked for in the current layer, then outside the layers. */
WeightId qn_weight(Builder *b, Role role);
LinearPart qn_part(Builder *b, Role role);
Norm qn_norm(Builder *b, Role role);

/* For a vector of at most MAX_HEAD_SIZE values that shapes the graph rather than joins it. */
bool qn_read_vector(Builder *b, Role role, float *values, int n);

/* Ends the layer being built with the output `x`, and starts the next, if any, with that input. */
bool qn_next_layer(Builder *b, ValueId x);

Rope qn_build_rope(Builder *b);

/* From queries, keys and values side by side to the joined heads, with the layer's head norms and
 * window if it has them. */
ValueId qn_build_attention(Builder *b, ValueId qkv, Rope rope);

/* The last norm and the output weight, or the embeddings where they are tied. */
ValueId qn_build_logits(Builder *b, ValueId x);

/* Shared by the families that differ from Llama in their tables alone. */
ValueId qn_llama_forward(Builder *b);
