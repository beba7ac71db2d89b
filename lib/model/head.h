/* Prediction heads: a model's own multi-token prediction (MTP) layer, or an assistant such as
 * Gemma 4's. From the target's last hidden state and the token that follows it, a head guesses the
 * token after that, and gives the state for its next guess.
 *
 * A head is a graph of its own, which names the target's tensors where it shares them:
 *
 *   its input     the input of the target's last op
 *   op 0          the target's last norm; a later guess puts its state in this op's output
 *   ...           the head itself
 *   last but one  the logits of the first FREQUENT_IDS alone, if the vocabulary is much larger
 *   last          all the logits
 */
#pragma once

#include "model/source/source.h"

enum { HEAD_LOGITS, HEAD_STATE, HEAD_FREQUENT_LOGITS }; /* its outputs */

/* Tokenizers number their tokens roughly by frequency. */
enum { FREQUENT_IDS = 32768 };

/* Whether a source holds an MTP layer; and whether it holds a head and no model. */
bool qn_source_has_mtp_layer(const Source *source);
bool qn_source_is_head(const Source *source);

/* Whether models of its family may have a head, in their own file or in another. */
bool qn_source_may_have_head(const Source *source);

/* Has the model that is loaded from `target` bring a head: that of `side`, which this takes over
 * even on failure, or with NULL its own, if it has one. Refuses a head that does not fit. It may
 * replace *target with a source that owns it. */
QuernStatus qn_source_use_head(Source **target, Source *side, QuernError *err);

/* The source of that head, which may be `target` itself; or NULL. */
const Source *qn_source_head(const Source *target);

/* Builds it into a zeroed graph, which has to be freed even on failure. */
QuernStatus qn_head_graph(const Source *target, const Graph *target_graph, Graph *graph,
                          QuernError *err);

/* An assistant has no cache of its own, and reads its target's. */
static inline bool borrows_caches(const Graph *head) {
    return head->n_caches > 1 && head->caches[1].borrowed;
}
