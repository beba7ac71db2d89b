/* Sharing out a number of bytes: the multiple-choice knapsack problem. */
#pragma once

#include "base/error.h"
#include "quant/types.h"

/* What each type would take and cost for one tensor. An infinite cost rules a type out, and at
 * least one is finite. */
typedef struct Offers {
    size_t bytes[N_TYPE_IDS];
    double costs[N_TYPE_IDS];
    TypeId chosen;
} Offers;

TypeId qn_smallest_offer(const Offers *offers);

/* Chooses for each of n tensors, so that the bytes stay within the budget and the costs add up to
 * the least. Sums of bytes that differ by under 1/16384 of the room for choice count as alike. */
QuernStatus qn_allot(Offers *offers, size_t n, size_t budget, QuernError *err);
