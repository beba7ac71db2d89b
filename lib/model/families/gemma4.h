/* What Gemma 4 has in common with its assistant. */
#pragma once

#include "model/builder.h"

/* `ropes` are those of the layers that see everything, and of the sliding ones. */
ValueId qn_gemma4_layers(Builder *b, ValueId x, const Rope ropes[2]);

extern const ClassDefault qn_gemma4_defaults[];
extern const char qn_gemma4_rope[];
extern const Trait qn_gemma4_own;

QuernStatus qn_gemma4_respell(json_t *config, QuernError *err);
void qn_gemma4_adjust(Hyper *h);
QuernStatus qn_gemma4_vary(Hyper *h, int layer, QuernError *err);

#define GEMMA4_TRAITS                                                                              \
    &qn_decoder, &qn_attention, &qn_unbiased, &qn_head_norms, &qn_gemma_ffn, &qn_mixture,          \
        &qn_rope, &qn_proportional_rope, &qn_gemma_layers, &qn_gemma4_own
