#include "model/source/derived.h"

#include <assert.h>
#include <stdlib.h>

static void free_derived(Maker *maker) {
    Derived *d = (Derived *)maker;
    if (d->release) d->release(d);
    qn_source_close(d->base);
    free(d->origins);
    free(d);
}

QuernStatus qn_derive(Source **source, const char *how, size_t size, QuernError *err) {
    Source *base = *source, *made;
    char name[PATH_MAX];
    TRY(qn_path(name, err, "%s (%s)", base->name, how));
    TRY(qn_source_new(&made, name, err));
    Derived *d = calloc(1, size);
    if (!d) return qn_source_finish(&made, FAIL_MEMORY(err));
    *d = (Derived){.maker.free = free_derived, .base = base};
    made->maker = &d->maker;
    *source = made;

    d->origins = calloc(2 * base->gguf.n_tensors + 1, sizeof(*d->origins));
    if (!d->origins) return FAIL_MEMORY(err);
    for (size_t i = 0; i < base->n_files; i++) TRY(qn_source_add_file(made, base->files[i], err));
    TRY(qn_gguf_add_shards(&made->gguf, base->gguf.n_files, err));
    return qn_gguf_copy_keys(&made->gguf, &base->gguf, err);
}

QuernStatus qn_derive_tensor(Source *source, const GgufTensor *like, const GgufTensor *origin,
                             const GgufTensor *shard_of, QuernError *err) {
    Derived *d = (Derived *)source->maker;
    const Gguf *base = &d->base->gguf;
    assert(source->gguf.n_tensors <= 2 * base->n_tensors);
    d->origins[source->gguf.n_tensors] = origin;
    TRY(qn_gguf_add_tensor(&source->gguf, like->name, like->type, like->n_dims, like->dims, err));
    if (!base->n_files) return QUERN_OK;

    size_t shard = 0;
    for (size_t place = shard_of - base->tensors; place >= base->shard_tensors[shard]; shard++)
        place -= base->shard_tensors[shard];
    source->gguf.shard_tensors[shard]++;
    return QUERN_OK;
}

const GgufTensor *qn_source_original(const Source *source, const GgufTensor *tensor) {
    while (source->maker && source->maker->free == free_derived) {
        const Derived *d = (const Derived *)source->maker;
        tensor = d->origins[tensor - source->gguf.tensors];
        source = d->base;
    }
    return tensor;
}
