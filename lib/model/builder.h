/* What a forward pass is written with. It names tensors by role; they have been checked against the
 * family's table by then, and one that the model lacks comes back as 0, which ops take as none. */
#pragma once

#include "model/family.h"
#include "model/source/source.h"

struct Builder {
    Graph *g;
    const Hyper *h; /* with the sizes of the layer being built */
    int layer;      /* that one, or -1 */
    const Source *source;
    struct Binding *bindings;
    const Hyper *whole;
    Hyper varied;
    const Graph *target; /* of the model whose prediction head this is; or NULL */
};

/* Keeps the first failure, as the graph does. */
#define BUILD_FAIL(b, ...)                                                                         \
    ((b)->g->failure.status ? (void)0                                                              \
                            : qn_error_set(&(b)->g->failure, QUERN_ERR_FORMAT, __VA_ARGS__))

typedef struct LinearPart LinearPart;

/* Binds the source's tensors, and builds its model; or with a `target`, its prediction head. */
QuernStatus qn_build_graph(const Source *source, const Hyper *h, const Graph *target, Graph *graph,
                           QuernError *err);

/* Likewise, with another forward pass than the family's, if that is not NULL. */
typedef ValueId Forward(Builder *b);
QuernStatus qn_build_graph_by(Forward *forward, const Source *source, const Hyper *h,
                              const Graph *target, Graph *graph, QuernError *err);

/* A role is looked for in the current layer, then outside the layers. */
bool qn_has(const Builder *b, Role role);
WeightId qn_weight(Builder *b, Role role);
WeightId qn_bias(Builder *b, Role role);
LinearPart qn_part(Builder *b, Role role);
Norm qn_norm(Builder *b, Role role);

/* The product of `in` and a role, plus its bias, and all that times `scale`; 0 stands for 1. */
Linear qn_scaled_product(Builder *b, ValueId in, Role role, float scale);

/* An RMSNorm with no weight. */
Norm qn_plain_norm(Builder *b, int width, float epsilon);

/* A constant with the tensor's columns one after another. */
WeightId qn_transposed(Builder *b, Role role);

/* Constant matrices: a tensor's transpose, and its values cut into rows of `cols`. */
WeightId qn_transposed_matrix(Builder *b, Role role);
WeightId qn_flattened(Builder *b, Role role, int cols);

/* The same for the sum of two tensors of one shape. */
WeightId qn_flattened_sum(Builder *b, Role role, Role other, int cols);

/* For a vector of at most MAX_HEAD_SIZE values that shapes the graph rather than joins it. */
bool qn_read_vector(Builder *b, Role role, float *values, int n);

/* Ends the layer being built with the output `x`, and starts the next, if any, with that input. */
bool qn_next_layer(Builder *b, ValueId x);

/* The tokens' rows, for which a batch may supply its own. As in transformers, the model's
 * embedding_scale applies to both. The second scales the tokens' rows alone, as Gemma does. */
ValueId qn_build_embeddings(Builder *b);
ValueId qn_build_scaled_embeddings(Builder *b, float table_scale);

/* The second is for sliding layers that have settings of their own. */
Rope qn_build_rope(Builder *b);
Rope qn_build_local_rope(Builder *b);

/* A tower's: the first half of the pairs turn by y, and the rest by x, at the same frequencies. */
Rope qn_build_axial_rope(Builder *b);

/* From queries, keys and values side by side to the joined heads, with whatever norms, window,
 * sinks and gates the layer has. */
ValueId qn_build_attention(Builder *b, ValueId qkv, Rope rope);

/* The usual blocks. Each normalizes `x`, and adds `residual`, which may be 0, to its result. */
ValueId qn_attention_block(Builder *b, ValueId x, Rope rope, ValueId residual);
ValueId qn_delta_block(Builder *b, ValueId x, ValueId residual);
ValueId qn_latent_attention_block(Builder *b, ValueId x, Rope rope, ValueId residual);
ValueId qn_ffn_block(Builder *b, ValueId x, ValueId residual);
ValueId qn_experts_block(Builder *b, ValueId x, ValueId residual);

/* qn_experts_block() in a layer that has a router, and otherwise qn_ffn_block(). */
ValueId qn_feed_forward(Builder *b, ValueId x, ValueId residual);

/* The product that widens `x`, with the family's activation. Without `gate`, the model has `both`
 * in one tensor. A `norm` of 0 is none. */
Linear qn_widening(Builder *b, ValueId x, Role norm, Role gate, Role up, Role both);

/* The product that ends a block, with the model's residual_scale. */
Linear qn_narrowing(Builder *b, ValueId in, Role role, ValueId residual);

/* The first half of qn_ffn_block(). */
ValueId qn_ffn_hidden(Builder *b, ValueId x);

/* Normalizes a block's result before adding it, as Gemma does. */
ValueId qn_add_normed(Builder *b, const char *name, ValueId result, Role norm, ValueId residual);

/* The last norm and the output weight, or the embeddings where they are tied. A model that is to
 * embed gets qn_build_vectors() instead. */
ValueId qn_build_logits(Builder *b, ValueId x);

/* The two ends of a prediction head, as model/head.h describes it. The first gives the input of its
 * layers. The second takes their normed output, and the state for the next guess; an `output` of 0
 * stands for the target's matrix. */
ValueId qn_build_head_input(Builder *b);
ValueId qn_build_head_logits(Builder *b, ValueId normed, ValueId state, WeightId output);

/* The forward pass around a family's mtp_layer, and the usual such layer. */
ValueId qn_mtp_forward(Builder *b);
ValueId qn_mtp_layer(Builder *b, ValueId x);

/* The cache of the target's last layer of this one's kind, sliding or not. */
CacheId qn_target_cache(Builder *b);

/* Shared by the families that differ from one of these in their tables alone. */
ValueId qn_gemma_forward(Builder *b);
ValueId qn_llama_forward(Builder *b);
ValueId qn_qwen35_forward(Builder *b);
