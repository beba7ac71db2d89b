/* What the makers of derive.h share. */
#pragma once

#include "model/source/derive.h"
#include "model/source/maker.h"

/* Each kind's struct starts with one. */
typedef struct Derived {
    Maker maker; /* the kind sets `mapped` and `read` */
    Source *base;
    const GgufTensor **origins;            /* the base's, for each tensor */
    void (*release)(struct Derived *self); /* what the kind owns; may be NULL */
} Derived;

/* Replaces *source with one that has its files, keys and number of shards, but no tensors yet, and
 * is named "NAME (how)". Its maker is a zeroed struct of `size` bytes, and has room for twice the
 * base's tensors. */
QuernStatus qn_derive(Source **source, const char *how, size_t size, QuernError *err);

/* Appends a tensor with the name, type and shape of `like`, in the shard that `shard_of` lies in.
 */
QuernStatus qn_derive_tensor(Source *source, const GgufTensor *like, const GgufTensor *origin,
                             const GgufTensor *shard_of, QuernError *err);
