/* Programs, and what the files that record ops work with. */
#pragma once

#include "gpu.h"

typedef struct CommandRecorder {
    Recorder base;
    Gpu *gpu;
    VkCommandBuffer commands; /* if none, the kernels go straight to the queue */
    uint64_t args_address;    /* where `args` will be uploaded */
    uint8_t *args;
    size_t args_size;
    ShaderWork work;
} CommandRecorder;

static inline const Limits *limits_of(const Recorder *r) {
    return &((const CommandRecorder *)r)->gpu->limits;
}

void qn_vk_product(Recorder *r);
void qn_vk_attend(Recorder *r);

/* work.c. Attention's work follows the lengths in the current step, for a range of blocks. */
Grid qn_vk_grid(const Recorder *r, Kernel kernel, const void *args, size_t n_groups);
double qn_vk_attend_work(const Bindings *bound, const Op *op, int first_block, int end_block);

/* Positions that one dispatch of attention covers. The software driver gives up on a shader
 * after 65,535 rounds of its loops. */
enum { BLOCKS_AT_ONCE = 32 };

typedef struct GpuProgram GpuProgram;

size_t qn_vk_program_bytes(const Graph *graph, const Capacity *capacity);
QuernStatus qn_vk_program_new(Gpu *gpu, GpuProgram **out, const Bindings *bindings,
                              QuernError *err);
void qn_vk_program_free(GpuProgram *program);
Gpu *qn_vk_program_gpu(const GpuProgram *program);
void qn_vk_run(GpuProgram *program, int first_op, int end_op);
