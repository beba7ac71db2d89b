/* The sizes of a context, from its parameters and the memory that there is. */
#include "run/context.h"

#include "graph/cache_types.h"
#include "model/embedding.h"

/* Logits are wide, so a pass takes only so many wanted rows; it bounds the largest buffer. */
enum { DEFAULT_PASS_ROWS = 512, MAX_PASS_WANTED = 128 };

/* A default length that had to be shortened is a multiple of this. */
enum { LENGTH_STEP = 256 };

static QuernStatus cache_type(const WeightType **type, const char *name, QuernError *err) {
    *type = name ? qn_type_named(name) : qn_type(TYPE_F16);
    if (*type && is_cache_type((*type)->id)) return QUERN_OK;
    return FAIL(err, QUERN_ERR_UNSUPPORTED, "cache type %s: not one of f32, f16, q8_0 and q4_0",
                name);
}

static QuernStatus setting(int *value, int given, int fallback, int limit, const char *what,
                           QuernError *err) {
    *value = given ? given : MIN(fallback, limit);
    if (*value > 0 && *value <= limit) return QUERN_OK;
    return FAIL(err, QUERN_ERR_ARGUMENT, "%d %s: the range is 1 to %d", *value, what, limit);
}

/* A further sequence wastes up to a page at its end, and copies one where it leaves another. A
 * window and its rollback may reach into a page at each end, and a pass adds its rows to them. */
static void set_length(Capacity *c, const Graph *g, int tokens) {
    c->tokens = tokens;
    c->positions = g->max_positions ? MIN(g->max_positions, tokens) : tokens;
    c->pages[STATE_FULL] = DIV_UP(tokens, PAGE) + 2 * (c->sequences - 1);
    const int64_t sliding =
        c->sequences * (DIV_UP((int64_t)g->window + ROLLBACK, PAGE) + 2) + DIV_UP(c->rows, PAGE);
    c->pages[STATE_WINDOW] = g->window ? (int)MIN(sliding, c->pages[STATE_FULL]) : 0;
}

/* Without a length in the parameters, this takes all of the model's. */
static QuernStatus read_params(Capacity *c, const QuernModel *model,
                               const QuernContextParams *params, QuernError *err) {
    const QuernContextParams p = params ? *params : (QuernContextParams){0};
    int tokens;
    *c = (Capacity){0};
    TRY(setting(&tokens, p.length, quern_model_context_length(model), MAX_CONTEXT,
                "tokens of context", err));
    TRY(setting(&c->sequences, p.sequences, 1, MAX_SEQUENCES, "sequences", err));
    TRY(setting(&c->rows, p.pass_rows, DEFAULT_PASS_ROWS, MAX_PASS_ROWS, "rows in a pass", err));
    TRY(cache_type(&c->key_type, p.key_type, err));
    TRY(cache_type(&c->value_type, p.value_type, err));

    const Graph *g = qn_model_graph(model);
    c->rollback = p.rollback;
    c->bf16_inputs = p.bf16_inputs;
    c->rows = MIN(c->rows, tokens);
    c->wanted = MIN(c->rows, MAX(MAX_PASS_WANTED, qn_model_least_wanted(model)));
    set_length(c, g, tokens);
    if (g->kind == MODEL_ENCODER || has_entry(g, ENTRY_ENCODER)) { /* an input is one pass */
        c->rows = MAX(c->rows, MIN(c->positions, MAX_PASS_ROWS));
        set_length(c, g, tokens); /* windows need pages for a whole pass */
        c->positions = MIN(c->positions, MAX_PASS_ROWS);
    }
    const Source *source = qn_model_source(model);
    if (g->kind == MODEL_ENCODER || (source && !qn_source_predicts(source)))
        c->wanted = c->rows; /* its outputs are narrow */
    return QUERN_OK;
}

static bool fits(const QuernModel *model, const QuernModel *draft, const QuernContextParams *params,
                 const Plan *plan) {
    Footprint beside = {0};
    if (draft) {
        const Graph *g = qn_model_graph(draft);
        beside.history = qn_model_cache_bytes(draft, params, plan->capacity.tokens);
        for (WeightId id = 1; id < g->n_weights; id++)
            beside.fixed += weight_bytes(&g->weights[id]);
    }
    if (qn_model_head(model)) {
        const Graph *g = qn_model_graph(qn_model_head(model));
        const Capacity *c = &plan->capacity;
        beside.history += qn_state_bytes(g, c, c->tokens, c->sequences);
        beside.fixed += qn_head_bytes(g, qn_model_graph(model));
    }
    return qn_placement_fits(qn_model_placement(model), qn_model_graph(model), plan, beside);
}

/* Halves the range of lengths, in whole steps, down to the longest that fits. Where the length is
 * not what takes the memory, as with a recurrent model, nothing is gained by a shorter one. */
static QuernStatus shorten(Capacity *c, const QuernModel *model, const QuernModel *draft,
                           const QuernContextParams *params, QuernError *err) {
    const Graph *g = qn_model_graph(model);
    bool grows = false;
    for (CacheId id = 1; id < g->n_caches; id++) grows |= g->caches[id].kind == STATE_FULL;
    if (!grows || g->kind == MODEL_ENCODER || c->tokens <= LENGTH_STEP) return QUERN_OK;

    Plan plan = {0};
    const QuernStatus status = qn_plan_init(&plan, g, *c, err);
    if (!status && !fits(model, draft, params, &plan)) {
        int low = 1,
            high = DIV_UP(c->tokens, LENGTH_STEP); /* low is taken, and high does not fit */
        while (high - low > 1) {
            const int middle = (low + high) / 2;
            set_length(&plan.capacity, g, middle * LENGTH_STEP);
            if (fits(model, draft, params, &plan))
                low = middle;
            else
                high = middle;
        }
        QuernContextParams shorter = params ? *params : (QuernContextParams){0};
        shorter.length = low * LENGTH_STEP;
        read_params(c, model, &shorter, NULL);
    }
    qn_plan_free(&plan);
    return status;
}

QuernStatus qn_capacity_beside(Capacity *c, const QuernModel *model, const QuernModel *draft,
                               const QuernContextParams *params, QuernError *err) {
    TRY(read_params(c, model, params, err));
    return params && params->length ? QUERN_OK : shorten(c, model, draft, params, err);
}

QuernStatus qn_capacity_for(Capacity *c, const QuernModel *model, const QuernContextParams *params,
                            QuernError *err) {
    return qn_capacity_beside(c, model, NULL, params, err);
}

void qn_allow_joins(QuernContextParams *params, int32_t n_rows) {
    if (n_rows > (params->pass_rows ? params->pass_rows : DEFAULT_PASS_ROWS))
        params->pass_rows = n_rows;
}

size_t qn_model_cache_bytes(const QuernModel *model, const QuernContextParams *params, int tokens) {
    Capacity c;
    if (read_params(&c, model, params, NULL)) return 0;
    return qn_state_bytes(qn_model_graph(model), &c, tokens, c.sequences);
}
