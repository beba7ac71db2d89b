/* Turning the errors of layers and logits into faults and doubts. */
#include "study/check/verdict.h"

#include <math.h>
#include <stdio.h>

#include "study/check/tolerance.h"

/* A calibrated file cannot pass with a KL divergence over the second; and over the first, only by
 * being better than a fresh rounding. */
#define LARGE_DIVERGENCE 0.5
#define RUINOUS_DIVERGENCE 1.0

enum { LEAST_CALIBRATED_PROMPT = 32 };

/* What the limits rest on, besides the figures of the fresh rounding. */
typedef struct Basis {
    NoiseModel file, own; /* the second is for the checkpoint on our engine */
} Basis;

static Basis find_basis(const Check *c, const Reference *reference, bool routed) {
    const CheckResult *result = c->result;
    const NoiseModel common = {result->method, reference->noise, routed, reference->n_tokens};
    Basis basis = {common, common};
    double vectors = 0;
    for (const TensorResult *t = result->tensors; t < result->tensors + result->n_tensors; t++) {
        if (t->source_is_quantized) basis.own.noise = reference->noise + INPUT_NOISE;

        /* Float types differ by a detour through another, and vectors are not rounded afresh. */
        if (!t->type->unpack && !t->failed) vectors = MAX(vectors, t->error);
    }
    basis.file.noise += vectors;
    return basis;
}

static const char *right_side(const Agreement *a) {
    return a->with_reference ? "reference" : "checkpoint";
}

/* Returns whether it passes. `limit` is what the fresh rounding allows, which may be too much. */
static bool judge_nmse(Check *c, const char *name, Agreement *a, double limit, const char *where) {
    a->limit = MAX(MIN(limit, MOST_NMSE), c->params->max_nmse);
    if (a->with_reference && a->own_nmse > a->own_limit)
        qn_fault(
            c, name,
            "the checkpoint itself, run by quern, has an NMSE of %.2g from the reference, over "
            "the limit of %.2g; the fault is in quern or the reference, not the file alone",
            a->own_nmse, a->own_limit);
    else if (a->nmse <= a->limit)
        return true;
    else if (a->nmse <= limit && isfinite(a->nmse))
        qn_doubt(c, name,
                 "the NMSE from the %s is %.2g, about that of a constant, but these types may lose "
                 "as much",
                 right_side(a), a->nmse);
    else
        qn_fault(c, name, "the NMSE from the %s is %.2g, over the limit of %.2g%s", right_side(a),
                 a->nmse, a->limit, where);
    return false;
}

static double own_limit(const Check *c, double limit) {
    return MAX(MIN(limit, MOST_NMSE), c->params->max_nmse);
}

void qn_judge_layers(Check *c, const Reference *reference, bool routed) {
    CheckResult *result = c->result;
    qn_check_begin(c, STAGE_ACTIVATIONS);
    result->stages[STAGE_ACTIVATIONS].n_checked = result->n_layers - 1;
    Basis basis = find_basis(c, reference, routed);
    double fresh = 0;
    for (int i = 0; i < (int)result->n_layers; i++) {
        LayerResult *layer = &result->layers[i];
        Agreement *a = &layer->agreement;
        snprintf(layer->name, sizeof(layer->name), i ? "%sblk.%d" : "embeddings",
                 result->is_vision ? "v." : "", i - 1);
        basis.file.routed = basis.own.routed = routed && i;
        a->own_limit = own_limit(c, qn_layer_limit(basis.own, 0));

        /* A calibrated layer also makes up for earlier ones, which may be coarser. */
        fresh = MAX(a->fresh_nmse, result->method == METHOD_CALIBRATED ? fresh : 0);

        /* Rescaling changes tied embeddings on purpose, as the tensors' stage has made sure. */
        if (!i && result->is_rescaled) fresh = MAX(fresh, a->nmse);
        const bool comparable = i || !result->is_rescaled;
        const double limit = comparable ? qn_layer_limit(basis.file, fresh) : INFINITY;
        judge_nmse(c, layer->name, a, limit, "");
    }
}

/* A calibrated file's weights keep no order, so only its outputs can show that it was made from
 * this checkpoint. */
static void doubt_calibrated(Check *c, const char *name, int32_t n_tokens) {
    const LogitsResult *l = &c->result->logits;
    const double most = MIN(MAX(l->fresh_divergence, LARGE_DIVERGENCE), RUINOUS_DIVERGENCE);
    if (n_tokens < LEAST_CALIBRATED_PROMPT)
        qn_doubt(c, name, "a calibrated file takes a prompt of %d tokens or more to judge",
                 LEAST_CALIBRATED_PROMPT);
    else if (l->divergence > most && c->params->max_nmse < 0)
        qn_doubt(
            c, name,
            "the KL divergence is %.2g, and %.2g without calibration; a fault could hide in that",
            l->divergence, l->fresh_divergence);
}

void qn_judge_logits(Check *c, const Reference *reference, bool routed) {
    LogitsResult *l = &c->result->logits;
    Agreement *a = &l->agreement;
    const char *name = l->are_distributions ? "logits" : "output";
    if (c->result->is_vision) name = "projector";
    const double given = c->params->max_nmse;
    qn_check_begin(c, STAGE_LOGITS);
    Basis basis = find_basis(c, reference, routed);
    basis.file.n_positions = (int32_t)c->result->stages[STAGE_LOGITS].n_checked;

    /* Rescaling moves all logits alike, which is harmless while it is less than their spread. */
    const double shift = c->result->is_rescaled && l->shift_nmse < 0.5 ? l->shift_nmse : 0;
    const double limit = given >= 0 ? given : qn_logits_limit(basis.file, a->fresh_nmse) + shift;
    a->own_limit = own_limit(c, qn_logits_limit(basis.own, 0));
    l->divergence_limit =
        given < 0 ? qn_divergence_limit(basis.file, l->fresh_divergence) : INFINITY;
    char where[192];
    if (a->nmse - l->shift_nmse <= MIN(limit, MOST_NMSE) && l->shift_nmse > 0.9 * a->nmse &&
        l->divergence <= l->divergence_limit)
        snprintf(
            where, sizeof(where),
            "; all logits are moved alike, by about %.3g, which leaves the probabilities alone "
            "but not a repeat penalty%s",
            l->shift, c->result->is_rescaled ? "; calibrate again, without --rescale-norms" : "");
    else
        snprintf(where, sizeof(where), "; it is worst at position %d", l->worst_position);
    if (!judge_nmse(c, name, a, limit, where)) return;

    if (l->divergence > l->divergence_limit)
        qn_fault(c, name,
                 "the KL divergence from the %s is %.2g, but a fresh rounding has %.2g and the "
                 "limit is %.2g",
                 right_side(a), l->divergence, l->fresh_divergence, l->divergence_limit);
    else if (c->result->method == METHOD_CALIBRATED)
        doubt_calibrated(c, name, reference->n_tokens);
}
