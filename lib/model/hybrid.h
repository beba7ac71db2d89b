/* Pieces of the families that have Mamba-2 layers, or that mix recurrent layers with attention. */
#pragma once

#include "model/builder.h"

/* Mamba-2's mixer, in the layers that neither attend nor have only a feed-forward block. A family
 * adds SSD_PARAMS, with the names that its config.json has for these settings. */
extern const Trait qn_ssd_mixer;
ValueId qn_ssd_block(Builder *b, ValueId x);

// clang-format off
#define SSD_PARAMS(taps_name, state_name, groups_name, heads_name, head_size_name)                 \
    {PARAM(ssm.taps), "ssm.conv_kernel", taps_name, 0, 1, MAX_TAPS, KEY_REQUIRED},                 \
    {PARAM(ssm.state), "ssm.state_size", state_name, 0, 1, MAX_HEAD_SIZE, KEY_REQUIRED},           \
    {PARAM(ssm.n_groups), "ssm.group_count", groups_name, 0, 1, MAX_SSD_HEADS, KEY_REQUIRED},      \
    {PARAM(ssm.n_heads), "ssm.time_step_rank", heads_name, 0, 1, MAX_SSD_HEADS, KEY_REQUIRED},     \
    {PARAM(config.value_size), NULL, head_size_name, 0, 1, MAX_SSD_HEAD_SIZE}
// clang-format on

enum { MAX_SSD_HEADS = 1024, MAX_SSD_HEAD_SIZE = MAX_WIDTH / MAX_SSD_HEADS };

/* For Family.respell: takes the infinity out of time_step_limit. */
QuernStatus qn_respell_step_limit(json_t *config, QuernError *err);

/* For ModelType.adjust: the class normalizes the mixer's output whole, however many groups it has.
 */
void qn_adjust_whole_norm(Hyper *h);

/* A GGUF gives key heads for each layer, and none to a layer that does not attend. The family adds
 * a row that reads `recurrent` from config.json, and its `vary` is or calls qn_vary_hybrid(). */
extern const Trait qn_hybrid_layers;
QuernStatus qn_vary_hybrid(Hyper *h, int layer, QuernError *err);

/* Gives the entries of a list of layer types the names that they have today. */
QuernStatus qn_respell_layer_types(json_t *types, QuernError *err);
