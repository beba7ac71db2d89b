/* Finding a model's prediction head, and checking that the two fit. */
#include "model/head.h"

#include <string.h>

#include "model/builder.h"
#include "model/source/checkpoint.h"
#include "model/source/derive.h"
#include "model/source/maker.h"

static const Family *family_of(const Source *source) {
    Text name;
    const Family *family;
    if (!qn_gguf_text(qn_gguf_key(&source->gguf, "general.architecture"), 0, &name)) return NULL;
    return qn_family_named(&family, name, NULL) ? NULL : family;
}

static bool has_layer(const Gguf *gguf, int layer) {
    for (size_t i = 0; i < gguf->n_tensors; i++)
        if (qn_tensor_layer(gguf->tensors[i].name) == layer) return true;
    return false;
}

/* Some files count a prediction layer that they do not hold. */
bool qn_source_has_mtp_layer(const Source *source) {
    Hyper h;
    return !qn_hyper_from_gguf(&h, &source->gguf, NULL) && h.n_mtp_layers && h.family->mtp_layer &&
           has_layer(&source->gguf, h.n_layers);
}

bool qn_source_is_head(const Source *source) {
    const Family *family = family_of(source);
    return family &&
           (family->assists || (!has_layer(&source->gguf, 0) && qn_source_has_mtp_layer(source)));
}

bool qn_source_may_have_head(const Source *source) {
    const Family *family = family_of(source), *other;
    for (size_t i = 0; family && (other = qn_family_at(i)); i++)
        if (other->assists && !strcmp(other->assists, family->name)) return true;
    return family && family->mtp_layer;
}

const Source *qn_source_head(const Source *target) {
    return target->head;
}

static QuernStatus check_fit(const Hyper *h, const Hyper *target, QuernError *err) {
    const char *family = h->family->assists ? h->family->assists : h->family->name;
    if (strcmp(family, target->family->name) != 0)
        return FAIL(err, QUERN_ERR_ARGUMENT, "the head is for a %s model, not for %s", family,
                    target->family->name);
    if (h->mtp.width != target->width)
        return FAIL(err, QUERN_ERR_ARGUMENT, "the head is for a model %d wide, not %d",
                    h->mtp.width, target->width);
    if (h->vocab != target->vocab)
        return FAIL(err, QUERN_ERR_ARGUMENT, "the head has %d tokens, but the model %d", h->vocab,
                    target->vocab);
    return QUERN_OK;
}

static QuernStatus build(const Source *target, const Graph *target_graph, Graph *graph,
                         QuernError *err) {
    Hyper h, target_hyper;
    TRY(qn_hyper_from_gguf(&h, &target->head->gguf, err));
    TRY(qn_hyper_from_gguf(&target_hyper, &target->gguf, err));
    if (!h.family->assists && !qn_source_has_mtp_layer(target->head))
        return FAIL(err, QUERN_ERR_ARGUMENT, "has no prediction head");
    TRY(check_fit(&h, &target_hyper, err));
    if (h.rope.dims == target_hyper.rope.dims)
        h.rope = target_hyper.rope; /* which the user may have overridden */
    TRY(qn_build_graph(target->head, &h, target_graph, graph, err));
    graph->window = target_graph->window; /* its steps have all of the target's page tables */
    for (CacheId id = 1; id < graph->n_caches; id++) {
        const GraphCache *cache = &graph->caches[id];
        const StateKind kind =
            cache->borrowed ? target_graph->caches[cache->borrowed].kind : STATE_FULL;
        if (cache->kind != kind || target_graph->short_context)
            return FAIL(err, QUERN_ERR_UNSUPPORTED,
                        "the head's attention does not fit the model's");
    }
    return QUERN_OK;
}

QuernStatus qn_head_graph(const Source *target, const Graph *target_graph, Graph *graph,
                          QuernError *err) {
    const QuernStatus status = build(target, target_graph, graph, err);
    if (status) qn_error_prefix(err, target->head->name);
    return status;
}

static QuernStatus try_head(const Source *target, QuernError *err) {
    Graph target_graph = {0}, graph = {0};
    QuernStatus status = qn_source_graph(target, &target_graph, &(ModelInfo){0}, err);
    if (!status) status = qn_head_graph(target, &target_graph, &graph, err);
    qn_graph_free(&graph);
    qn_graph_free(&target_graph);
    return status;
}

/* A checkpoint that is opened to be run shows no head, so that it has the same keys, and so takes
 * the same saved caches, whether or not it drafts. */
QuernStatus qn_source_use_head(Source **source, Source *side, QuernError *err) {
    QuernStatus status = qn_source_split_latents(source, err); /* as loading would */
    if (status) {
        qn_source_close(side);
        return status;
    }
    Source *target = *source;
    if (!side && qn_checkpoint_has_head(target))
        TRY(qn_source_open(&side, target->name, SOURCE_HEAD_ONLY, err));
    if (!side && !qn_source_has_mtp_layer(target)) return QUERN_OK;
    target->head = side ? side : target;
    status = try_head(target, err);
    if (!status) return QUERN_OK;
    target->head = NULL;
    qn_source_close(side);
    return status;
}
