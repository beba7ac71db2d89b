/* What the families that give vectors or scores share. */
#pragma once

#include "model/builder.h"

extern const Trait qn_encoder;       /* the sizes of a model like BERT, with its layer norms */
extern const Trait qn_dense_modules; /* sentence-transformers', after the pooling */

/* Gives an encoder that declares no pooling the usual one, and refuses rank with no classifier. */
QuernStatus qn_settle_pooling(Hyper *h, QuernError *err);

/* Finds the parts of a classifier. */
QuernStatus qn_inspect_classifier(Hyper *h, const Gguf *gguf, QuernError *err);

/* Ends an encoder's pass with its pooling, which is not rank, and any Dense modules. */
ValueId qn_build_pooled(Builder *b, ValueId x);

/* Stands in for the logits where none are wanted: the last norm, and then the pooling of an encoder
 * or the classifier of a decoder. */
ValueId qn_build_vectors(Builder *b, ValueId x);

/* Shared by the encoders whose norms follow their residuals. */
ValueId qn_bert_forward(Builder *b);
