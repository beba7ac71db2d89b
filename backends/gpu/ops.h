/* Which ops a GPU has kernels for, and which of their fields those know. */
#pragma once

#include "record.h"

/* A Backend's supports(). */
bool qn_gpu_supports(const Graph *graph, const Op *op, QuernError *why);

/* Launches the kernels of r->op, which has to be supported. */
void qn_gpu_record_op(Recorder *r);
