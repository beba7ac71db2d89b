/* What the RWKV families share. Their receptance has the role ATTN_Q. */
#pragma once

#include "model/builder.h"

extern const Trait qn_rwkv_sizes;
extern const Trait qn_rwkv_world; /* RWKV-6 and 7: LayerNorms, projections and channel mixing */
extern const Trait qn_rwkv_finch; /* RWKV-6's ranks; FINCH_ROWS has its tensors */

#define RWKV_PREFIXES "rwkv.|model.|rwkv7."

/* A layer's tensor, under the name that transformers gives its block, or RWKV's own. */
#define TIME(name) "blocks.#.attention." name "|blocks.#.att." name
#define CHANNEL(name) "blocks.#.feed_forward." name "|blocks.#.ffn." name

/* The shares of a token shift, one vector for each input. */
#define LERPS .dims = {FIELD(width), FIELD(one), FIELD(one), FIELD(rwkv.n_lerps)}

/* RWKV-6's shift and decay, but for the low-rank shares. `IN` spells a checkpoint's name. */
// clang-format off
#define FINCH_ROWS(IN)                                                                             \
    {TIME_LERP_X, "blk.#.time_mix_lerp_x", IN("time_maa_x$"), VECTOR(width)},                      \
    {TIME_LERPS, "blk.#.time_mix_lerp_fused", IN("time_maa_{wkvrg}$"), LERPS, KEEP_F32},           \
    {DECAY_BIAS, "blk.#.time_mix_decay", IN("time_decay$"), VECTOR(width)},                        \
    {DECAY_DOWN, "blk.#.time_mix_decay_w1", IN("time_decay_w1$"),                                  \
     MATRIX(width, rwkv.decay_rank), TRANSPOSED},                                                  \
    {DECAY_UP, "blk.#.time_mix_decay_w2", IN("time_decay_w2$"),                                    \
     MATRIX(rwkv.decay_rank, width), TRANSPOSED},                                                  \
    {TIME_GATE, "blk.#.time_mix_gate", IN("gate"), MATRIX(width, width)}
// clang-format on

#define LERP_STACK .dims = {FIELD(rwkv.lerp_rank), FIELD(width), FIELD(rwkv.n_lerps)}

/* The embeddings, with their norm. */
ValueId qn_rwkv_embed(Builder *b);

/* Goes from the normalized `x` to that of the token before; the shares are left to the caller. */
Mix qn_token_shift(Builder *b, ValueId x, Role norm);

/* Of a value that holds several as wide as the model. */
ValueId qn_nth_input(Builder *b, ValueId all, int index);

ValueId qn_project(Builder *b, const char *name, ValueId x, Role role, Activation activation);

/* last(up(first(down x)) + bias). Its roles follow one another, as DECAY_DOWN, _UP and _BIAS do. */
typedef struct LowRank {
    Role down;
    Activation first, last;
    bool unbiased;
} LowRank;

ValueId qn_low_rank(Builder *b, const char *name, ValueId x, LowRank path);

/* Completes the op with the layer's heads and tables, and adds its projection to `x`. */
ValueId qn_wkv_output(Builder *b, Wkv op, ValueId x);

/* Each adds its result to `x`. The first is RWKV-6's time mixing, by WKV_6 or WKV_GATED. */
ValueId qn_finch_block(Builder *b, ValueId x, WkvRule rule);
ValueId qn_channel_block(Builder *b, ValueId x);
