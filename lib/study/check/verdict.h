/* Holds the measurements of the last two stages to their limits. */
#pragma once

#include "study/check/reference.h"

/* `routed` says that the model chooses among experts. Entry 0 of the layers is the embeddings. */
void qn_judge_layers(Check *c, const Reference *reference, bool routed);
void qn_judge_logits(Check *c, const Reference *reference, bool routed);
