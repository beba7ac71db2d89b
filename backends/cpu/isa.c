#include <string.h>

#include "base/os.h"
#include "kernels.h"

#if defined(__x86_64__)
#include <cpuid.h>

static bool has_avx2(void) {
    unsigned a, b, c, d;
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
           __get_cpuid(1, &a, &b, &c, &d) && c & bit_F16C;
}

static bool has_avx512(void) {
    return has_avx2() && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
           __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl") &&
           __builtin_cpu_supports("avx512vnni");
}

static bool has_bf16_dot(void) {
    unsigned a, b, c, d;
    return __get_cpuid_count(7, 1, &a, &b, &c, &d) && a & bit_AVX512BF16;
}
#elif defined(__aarch64__)
static bool has_neon(void) {
    return qn_os_has_arm_dotprod();
}
#endif

static bool has_scalar(void) {
    return true;
}

#define ISA_ROW(isa)                                                                               \
    .name = #isa, .present = has_##isa, .fill_matrix = qn_cpu_product_##isa,                       \
    .fill = {qn_cpu_rows_##isa, qn_cpu_attend_##isa, qn_cpu_curves_##isa,                          \
             qn_cpu_wkv_##isa,  qn_cpu_whole_##isa,  qn_cpu_limits_##isa}

/* Best first. */
static const struct {
    const char *name;
    bool (*present)(void);
    void (*fill_matrix)(MatrixKernels *);
    void (*fill[6])(Kernels *);
} isas[] = {
#if defined(__x86_64__)
    {ISA_ROW(avx512)},
    {ISA_ROW(avx2)},
#elif defined(__aarch64__)
    {ISA_ROW(neon)},
#endif
    {ISA_ROW(scalar)},
};

QuernStatus qn_cpu_kernels(Kernels *kernels, const char *isa, QuernError *err) {
    for (size_t i = 0; i < COUNT(isas); i++) {
        if ((isa && strcmp(isa, isas[i].name) != 0) || !isas[i].present()) continue;
        *kernels = (Kernels){.isa = isas[i].name};
        isas[i].fill_matrix(&kernels->matrix);
        for (size_t part = 0; part < COUNT(isas[i].fill); part++) isas[i].fill[part](kernels);
#if defined(__x86_64__)
        kernels->bf16_dot = isas[i].present == has_avx512 && has_bf16_dot();
#endif
        return QUERN_OK;
    }
    return FAIL(err, QUERN_ERR_UNSUPPORTED, "instruction set %s: this CPU does not have it", isa);
}
