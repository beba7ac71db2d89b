#include "study/calibrate/blas.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>

#include "config.h"

/* The CBLAS standard's numbers. */
enum { ROW_MAJOR = 101, AS_IS = 111, TRANSPOSED = 112, LOWER = 122, UNIT = 132, LEFT = 141 };

static struct {
    void (*cblas_sgemm)(int, int, int, int, int, int, float, const float *, int, const float *, int,
                        float, float *, int);
    void (*cblas_ssyrk)(int, int, int, int, int, float, const float *, int, float, float *, int);
    void (*cblas_strsm)(int, int, int, int, int, int, int, float, const float *, int, float *, int);
    void (*spotrf_)(const char *, const int *, float *, const int *, int *, size_t);
    void (*openblas_set_num_threads)(int);
    char failure[256];
} blas;

static void load(void) {
    void *library = dlopen("libopenblas.so.0", RTLD_NOW);
#define LOAD(name) (blas.name = dlsym(library, #name))
    if (library && LOAD(cblas_sgemm) && LOAD(cblas_ssyrk) && LOAD(cblas_strsm) && LOAD(spotrf_) &&
        LOAD(openblas_set_num_threads))
        blas.openblas_set_num_threads(1);
    else
        snprintf(blas.failure, sizeof(blas.failure), "%s", dlerror());
}

QuernStatus qn_blas_open(QuernError *err) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    if (!QN_HAVE_OPENBLAS)
        return FAIL(err, QUERN_ERR_UNSUPPORTED, "calibration: quern was built without OpenBLAS");
    pthread_once(&once, load);
    return *blas.failure ? FAIL(err, QUERN_ERR_UNSUPPORTED, "OpenBLAS: %s", blas.failure)
                         : QUERN_OK;
}

void qn_add_product(float *out, int stride, int m, int n, int k, float factor, Operand a,
                    Operand b) {
    if (!m || !n || !k) return;
    blas.cblas_sgemm(ROW_MAJOR, a.transposed ? TRANSPOSED : AS_IS,
                     b.transposed ? TRANSPOSED : AS_IS, m, n, k, factor, a.data, a.stride, b.data,
                     b.stride, 1, out, stride);
}

void qn_add_square(float *out, int stride, int n, int k, const float *a, int a_stride) {
    blas.cblas_ssyrk(ROW_MAJOR, LOWER, TRANSPOSED, n, k, 1, a, a_stride, 1, out, stride);
}

bool qn_cholesky(float *matrix, int n) {
    int problem;
    blas.spotrf_("U", &n, matrix, &n, &problem, 1); /* LAPACK sees the transpose */
    return !problem;
}

void qn_solve_lower(const float *lower, int n, bool transposed, float *b, int stride, int k) {
    blas.cblas_strsm(ROW_MAJOR, LEFT, LOWER, transposed ? TRANSPOSED : AS_IS, UNIT, n, k, 1, lower,
                     n, b, stride);
}
