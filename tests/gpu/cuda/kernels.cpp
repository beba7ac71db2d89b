/* The back end's kernels, compiled for the host. */
#include "intrinsics.h"

#include "backends/cuda/kernels/attend.cu"
#include "backends/cuda/kernels/attend_halves.cu"
#include "backends/cuda/kernels/experts.cu"
#include "backends/cuda/kernels/limits.cu"
#include "backends/cuda/kernels/matvec.cu"
#include "backends/cuda/kernels/rows.cu"
#include "backends/cuda/kernels/states.cu"
#include "backends/cuda/kernels/store.cu"
#include "backends/cuda/kernels/tile.cu"
