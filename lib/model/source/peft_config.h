/* The settings in adapter_config.json. */
#pragma once

#include "base/buffer.h"
#include "format/json.h"

typedef struct PeftConfig {
    json_t *json;
    double rank, alpha;
    Buffer rank_patterns, alpha_patterns;
    bool rank_stabilized; /* the scale divides by the root of the rank */
    bool ties_adapters;   /* that of the embeddings reaches a tied output */
} PeftConfig;

/* Refuses, by name, each setting that makes it more than a plain LoRA. Free it even on failure. */
QuernStatus qn_peft_config_load(PeftConfig *config, const char *path, QuernError *err);
void qn_peft_config_free(PeftConfig *config);

/* `name` is a module's or a parameter's, as the base model has it. */
QuernStatus qn_peft_rank_and_alpha(const PeftConfig *config, const char *name, double *rank,
                                   double *alpha, QuernError *err);
bool qn_peft_targets_parameter(const PeftConfig *config, const char *name);
