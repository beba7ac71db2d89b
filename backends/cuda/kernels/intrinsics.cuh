/* All that the kernels use of CUDA, beside its mathematical functions. tests/gpu/cuda has a
 * stand-in for each, so that the same kernels run on the host. Every lane of a warp takes part in
 * the functions that exchange values. */
#pragma once

#include <stdint.h>

#define DEVICE static __device__ __forceinline__
#define METHOD __device__ __forceinline__
#define SHARED __shared__
#define UNROLLED _Pragma("unroll")
#define ROLLED _Pragma("unroll 1")

/* Starts a kernel's definition. `blocks` of them have to fit a multiprocessor's registers. */
#define KERNEL(name, Job, threads, blocks)                                                         \
    extern "C" __global__ void __launch_bounds__(threads, blocks)                                  \
        qn_kernel_##name(const __grid_constant__ Push push, const __grid_constant__ Job job);      \
    extern "C" const CudaKernel qn_cuda_##name = {(const void *)qn_kernel_##name, threads};        \
    extern "C" __global__ void __launch_bounds__(threads, blocks)                                  \
        qn_kernel_##name(const __grid_constant__ Push push, const __grid_constant__ Job job)

DEVICE uint32_t thread_index() {
    return threadIdx.x;
}

DEVICE uint32_t block_index() {
    return blockIdx.x;
}

/* As much as the launch asked for. */
DEVICE uint8_t *shared_memory() {
    extern __shared__ uint4 launched[];
    return (uint8_t *)launched;
}

DEVICE void sync_block() {
    __syncthreads();
}

DEVICE void sync_warp() {
    __syncwarp();
}

DEVICE float shuffle_xor(float x, int mask) {
    return __shfl_xor_sync(~0u, x, mask);
}

DEVICE uint32_t atomic_add(uint32_t *to, uint32_t x) {
    return atomicAdd(to, x);
}

/* Of four signed bytes each. */
DEVICE int dot4(uint32_t a, uint32_t b, int sum) {
    return __dp4a((int)a, (int)b, sum);
}

/* Each of the selector's four lowest nibbles, all below 8, picks a byte of a and then b. */
DEVICE uint32_t permute(uint32_t a, uint32_t b, uint32_t selector) {
    return __byte_perm(a, b, selector);
}

DEVICE uint32_t bits_of(float x) {
    return __float_as_uint(x);
}

DEVICE float float_of(uint32_t bits) {
    return __uint_as_float(bits);
}

DEVICE float from_half(uint32_t bits) {
    float x;
    asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"((uint16_t)bits));
    return x;
}

DEVICE uint32_t to_halves(float low, float high) {
    uint32_t both;
#if __CUDA_ARCH__ >= 800
    asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(both) : "f"(low), "f"(high));
#else
    asm("{ .reg .f16 a, b; cvt.rn.f16.f32 a, %1; cvt.rn.f16.f32 b, %2; mov.b32 %0, {a, b}; }"
        : "=r"(both)
        : "f"(low), "f"(high));
#endif
    return both;
}

/* From global memory that no thread writes while the kernel runs. */
template <typename T> DEVICE T load_constant(const uint8_t *from) {
    return __ldg((const T *)from);
}

DEVICE void prefetch(const uint8_t *from) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(__cvta_generic_to_global(from)));
}

DEVICE uint32_t shared_address(const void *p) {
    return (uint32_t)__cvta_generic_to_shared(p);
}

/* Sixteen bytes from global to shared memory, which are there after this thread's await_copies().
 */
DEVICE void copy_async(uint8_t *to, const uint8_t *from) {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(to)),
                 "l"(__cvta_generic_to_global(from))
                 : "memory");
#else
    *(uint4 *)to = load_constant<uint4>(from);
#endif
}

DEVICE void await_copies() {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.wait_all;" ::: "memory");
#endif
}

/* Four 8 x 8 matrices of halves from shared memory. Lane 8 i + r points at row r of matrix i. Of
 * each, lane 4 r + c gets the halves 2 c and 2 c + 1 of row r, or of column r if transposed. */
DEVICE uint4 load_matrices(const uint8_t *row) {
    uint4 m;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w)
                 : "r"(shared_address(row))
                 : "memory");
    return m;
}

DEVICE uint4 load_transposed(const uint8_t *row) {
    uint4 m;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w)
                 : "r"(shared_address(row))
                 : "memory");
    return m;
}

/* C += A B', for A of 16 x 16 halves and B of 8 x 16, in matrices as load_matrices() gives them.
 * A's are top left, bottom left, top right and bottom right; B's are left and right. Lane 4 r + c
 * has columns 2 c and 2 c + 1 of C's row r, and then of its row r + 8. */
DEVICE void multiply_add(float4 &c, uint4 a, uint32_t left, uint32_t right) {
#if __CUDA_ARCH__ >= 800
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
                 "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
                 : "+f"(c.x), "+f"(c.y), "+f"(c.z), "+f"(c.w)
                 : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(left), "r"(right));
#else
    asm volatile("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 "
                 "{%0, %1, %2, %3}, {%4, %5}, {%8}, {%0, %1, %2, %3};"
                 "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 "
                 "{%0, %1, %2, %3}, {%6, %7}, {%9}, {%0, %1, %2, %3};"
                 : "+f"(c.x), "+f"(c.y), "+f"(c.z), "+f"(c.w)
                 : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(left), "r"(right));
#endif
}
