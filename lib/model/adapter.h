/* LoRA adapters: a GGUF file as llama.cpp's convert_lora_to_gguf.py writes it, or a PEFT folder. */
#pragma once

#include "model/source/source.h"

/* One weight W becomes W + scale B A, in each of its dims[2] matrices. The rank is b->dims[0].
 *
 *                 base->dims      a->dims         b->dims         W[row][col] gains, over k
 *   a matrix      {cols, rows}    {cols, rank}    {rank, rows}    b[row][k] a[k][col]
 *   token_embd    {cols, rows}    {rank, rows}    {rank, cols}    a[row][k] b[col][k]
 *
 * An output that is tied to token_embd does not change with it. */
typedef struct LoraPair {
    const GgufTensor *base;  /* the model's */
    const GgufTensor *a, *b; /* each has its `data`, in any type that a matrix may have */
    bool is_table;           /* the second form */
    float scale;             /* all of it: alpha, the rank and the user's. It may be 0 */
} LoraPair;

typedef struct Lora {
    Source *source; /* holds A and B, and lists the adapter's files */
    LoraPair *pairs;
    size_t n_pairs;
} Lora;

/* Opens an adapter of either kind and checks it against the model. Close it even on failure. */
QuernStatus qn_adapter_open(Lora *lora, QuernAdapter adapter, const Source *model, QuernError *err);

/* Accepts a zeroed struct. */
void qn_adapter_close(Lora *lora);

/* Adds the pairs to a graph that has no ops yet. Its new weights point into the adapter. */
void qn_adapter_attach(const Lora *lora, Graph *graph);

/* Once the graph is finished: refuses an adapter of a weight that no op could adapt. */
QuernStatus qn_adapter_check_used(const Lora *lora, const Graph *graph, QuernError *err);
