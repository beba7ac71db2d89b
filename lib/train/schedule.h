/* The order in which a training pass runs its ops, and where their rows lie.
 *
 * The forward pass keeps each layer's input. The backward pass takes the layers from last to first,
 * and first runs again those of a layer's ops that its gradients need. */
#pragma once

#include "train/pass.h"

typedef struct OpStep {
    int op;
    bool backward, wants_out;
} OpStep;

typedef struct OpBuffer {
    int op;
    BufferKind kind;
    int first_step, last_step;
    size_t stride, size, offset; /* in floats */
    struct OpBuffer *next;       /* by offset */
} OpBuffer;

typedef struct Schedule {
    OpStep *steps;     /* the loss has only one, a backward step that does both */
    OpBuffer *buffers; /* by first_step */
    int n_steps, n_buffers;
    size_t floats;
} Schedule;

/* As many of the last layers are kept whole, and not run again, as leave all the buffers within
 * `room` bytes. Free the schedule even on failure. */
QuernStatus qn_schedule_init(Schedule *s, const Pass *p, size_t room, QuernError *err);
void qn_schedule_free(Schedule *s);

/* `memory` holds the buffers. */
QuernStatus qn_schedule_run(const Schedule *s, Pass *p, float *memory);
