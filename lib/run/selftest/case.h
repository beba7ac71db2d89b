/* One op at one size, inside the smallest model that can feed it. */
#pragma once

#include "graph/backend.h"
#include "graph/op_table.h"
#include "run/context.h"

typedef struct Case {
    const WeightType *type; /* of the weights, or of the cache */
    OpKind kind;
    int rows;
    enum { NOT_BRIEF, ONE_TYPE, EACH_TYPE } brief; /* with which types the self-test runs it */

    int cols, outputs; /* of the input and of each part; a scan's outputs are its state */
    int n_parts;       /* if `mixed`, the second part or the cached values have another type */
    bool mixed, bias, residual, gated, times, combined;
    bool outliers; /* a few of a product's inputs are far larger than the rest */
    bool exact;    /* a product's inputs, even after its norm, are ones that 8 bits hold */
    bool bf16_inputs, fixed_point;
    int n_heads; /* of a product by heads */
    Activation activation;
    enum { NO_NORM, RMS_NORM, LAYER_NORM } norm; /* of the input, or of queries and keys */

    int n_experts, n_chosen;
    Scoring scoring;

    /* Of attention, which is latent if they have a value_size. A delta op's queries stand for its
     * values, and an ssd's keys for groups. */
    Heads heads;
    WkvRule rule;
    int taps;
    bool adjacent, long_rope, sinks, bidirectional;
    bool joined; /* rows go in blocks that share an angle and see each other, as an image's do */
    enum { ONE_AXIS, AXES_BY_TURNS, AXES_BY_HALVES } axes; /* of rope; the last pairs by halves */
    bool rewound;                                          /* the history ends with a cut */
    bool copied; /* the second sequence's history is a copy of the first's */
    bool whole;  /* a product feeds the attention, and the output is the wanted rows' logits */
    Pooling pooling;
    int pairs, window;
    int sequences, history; /* rows go round the sequences, each this long already */
} Case;

enum { CASE_VOCAB = 61 };

typedef enum CaseSet {
    CASES_CHECKED,
    CASES_BRIEF, /* the fewest of those that reach each of a GPU's kernels with each type */
    CASES_TIMED,
} CaseSet;

typedef bool CaseVisit(const Case *c, void *arg);

/* Says whether every call of `visit` returned true. It stops at the first that does not. */
bool qn_each_case(CaseSet set, CaseVisit *visit, void *arg);

/* Such as "rows=5 cols=512 outputs=2x33 gated". */
void qn_case_describe(const Case *c, char *text, size_t size);

extern const char *const qn_case_activations[N_ACTIVATIONS]; /* each after a space */

/* What a timed case cannot avoid: reading its weights or history once, and its multiply-adds. An op
 * that runs alone also has to read its rows, which qn_op_add_cost() neglects. */
typedef struct CaseCost {
    double bytes, macs;
} CaseCost;

CaseCost qn_case_cost(const Case *c);

/* Fills `size` bytes with seeded blocks, some of which have the most extreme codes. */
void qn_case_blocks(uint8_t *blocks, size_t size, const WeightType *type, uint64_t *seed);

/* Loads a weight that belongs to no model. */
QuernStatus qn_case_weight(DeviceWeight **out, Device *device, Pool *pool, const Weight *weight,
                           const void *blocks, QuernError *err);

/* Loads the case's model, with seeded weights. Its op is the first of that kind. */
QuernStatus qn_case_model(QuernModel **model, const Case *c, const QuernModelParams *params,
                          QuernError *err);

typedef struct CaseRun {
    QuernContext *ctx;
    int op;
    float *output;
    size_t n_outputs;
} CaseRun;

/* Runs the history and then the rows, keeping the op's output. The op can then be run again. If the
 * device does not support one of the case's ops, it leaves no context. */
QuernStatus qn_case_run(CaseRun *run, const Case *c, const QuernModelParams *params,
                        QuernError *err);
void qn_case_run_free(CaseRun *run);

typedef struct CaseResult {
    bool skipped; /* the device leaves the case's op, or its type, to the CPU */
    bool ok;
    size_t n_values, different, not_finite;
    double error; /* squared, over the reference's square; at most 1 */
    uint32_t crc; /* of the device's output */
} CaseResult;

/* It is ok if they have the same bits, and are finite. */
CaseResult qn_case_compare(const float *got, const float *want, size_t n_values);

/* Compares a device with the scalar code. The CPU must give the same bits. A GPU must come close,
 * as must AVX-512 with BF16 inputs. */
QuernStatus qn_case_check(CaseResult *result, const Case *c, const QuernModelParams *params,
                          QuernError *err);
