/* Pages and recurrent slots are reused without being cleared, so beside a sequence's own state they
 * hold remains of other texts and of rejected drafts. These copy the part that the sequence can
 * still read, and zero the rest. `out` and `in` are one cache_unit() each. */
#pragma once

#include "run/context_internal.h"

/* Keeps the first `n_positions` of a page. */
QuernStatus qn_scrub_page(const QuernContext *ctx, CacheId id, int n_positions, uint8_t *out,
                          const uint8_t *in, QuernError *err);

/* Keeps what recurrent ops need to go on from any length that `extent` can be cut to. */
QuernStatus qn_scrub_slot(const QuernContext *ctx, CacheId id, const Extent *extent, uint8_t *out,
                          const uint8_t *in, QuernError *err);
