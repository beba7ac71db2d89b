#include "study/check/verdict.h"

#include <stdio.h>

#include "study/check/tolerance.h"

/* The file's, and the checkpoint's own as our engine runs it. */
typedef struct Noise {
    double file, own;
} Noise;

/* That of the noisiest tensor in a layer or outside the layers, which feed every one. */
static Noise layer_noise(const CheckResult *result, int layer) {
    Noise noise = {0};
    for (const TensorResult *t = result->tensors; t < result->tensors + result->n_tensors; t++) {
        const int own_layer = qn_tensor_layer(t->name);
        if (own_layer >= 0 && own_layer != layer) continue;
        noise.file = MAX(noise.file, qn_tensor_noise(t));
        if (t->source_is_quantized) noise.own = INPUT_NOISE;
    }
    return noise;
}

static void set_limits(const Check *c, const Reference *reference, Agreement *a, Noise noise,
                       double (*limit)(Noisy run), bool routed) {
    const Noisy file = {noise.file + reference->noise, routed, reference->n_tokens};
    const Noisy own = {noise.own + reference->noise, routed, reference->n_tokens};
    a->limit = MAX(limit(file), c->params->max_nmse);
    a->own_limit = MAX(limit(own), c->params->max_nmse);
}

static void judge(Check *c, const char *name, const Agreement *a, const char *where) {
    if (a->with_reference && a->own_nmse > a->own_limit)
        qn_fault(
            c, name,
            "the checkpoint itself, run by quern, has an NMSE of %.2g from the reference, over "
            "the limit of %.2g; the fault is in quern or the reference, not the file alone",
            a->own_nmse, a->own_limit);
    else if (a->nmse > a->limit)
        qn_fault(c, name, "the NMSE from the %s is %.2g, over the limit of %.2g%s",
                 a->with_reference ? "reference" : "checkpoint", a->nmse, a->limit, where);
}

void qn_judge_layers(Check *c, const Reference *reference, bool routed) {
    CheckResult *result = c->result;
    qn_check_begin(c, STAGE_ACTIVATIONS);
    result->stages[STAGE_ACTIVATIONS].n_checked = result->n_layers - 1;
    for (int i = 0; i < (int)result->n_layers; i++) {
        LayerResult *layer = &result->layers[i];
        snprintf(layer->name, sizeof(layer->name), i ? "blk.%d" : "embeddings", i - 1);
        set_limits(c, reference, &layer->agreement, layer_noise(result, i - 1), qn_layer_limit,
                   routed && i);
        judge(c, layer->name, &layer->agreement, "");
    }
}

void qn_judge_logits(Check *c, const Reference *reference, bool routed) {
    LogitsResult *logits = &c->result->logits;
    const int n_layers = (int)c->result->n_layers - 1;
    Noise noise = {0};
    for (int i = 0; i < n_layers; i++) {
        const Noise layer = layer_noise(c->result, i);
        noise = (Noise){noise.file + layer.file / n_layers, MAX(noise.own, layer.own)};
    }
    char where[64];
    snprintf(where, sizeof(where), "; it is worst at position %d", logits->worst_position);
    qn_check_begin(c, STAGE_LOGITS);
    set_limits(c, reference, &logits->agreement, noise, qn_logits_limit, routed);
    if (c->params->max_nmse >= 0) logits->agreement.limit = c->params->max_nmse;
    judge(c, logits->are_distributions ? "logits" : "output", &logits->agreement, where);
}
