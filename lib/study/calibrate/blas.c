/* Loading OpenBLAS at run time, and calling it. */
#include "study/calibrate/blas.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>

#include "base/os.h"
#include "base/pages.h"
#include "config.h"

/* The CBLAS standard's numbers. */
enum { ROW_MAJOR = 101, AS_IS = 111, TRANSPOSED = 112, LOWER = 122 };
enum { NON_UNIT = 131, UNIT = 132, LEFT = 141, RIGHT = 142 };

enum { FACTOR_BLOCK = 192 }; /* rows and columns, in the Cholesky factorization */

/* What OpenBLAS maps for each call in progress, with some to spare. */
enum { BUFFER_BYTES = 129 << 20 };

static struct {
    void (*cblas_sgemm)(int, int, int, int, int, int, float, const float *, int, const float *, int,
                        float, float *, int);
    void (*cblas_ssyrk)(int, int, int, int, int, float, const float *, int, float, float *, int);
    void (*cblas_strsm)(int, int, int, int, int, int, int, float, const float *, int, float *, int);
    void (*spotrf_)(const char *, const int *, float *, const int *, int *, size_t);
    void (*openblas_set_num_threads)(int);
    void *(*blas_memory_alloc)(int);
    void (*blas_memory_free)(void *);
    int n_buffers; /* that it has mapped, and keeps */
    char failure[256];
} blas;

static void load(void) {
    void *library = qn_os_open_library("openblas", 0);
#define LOAD(name) (blas.name = dlsym(library, #name))
    if (library && LOAD(cblas_sgemm) && LOAD(cblas_ssyrk) && LOAD(cblas_strsm) && LOAD(spotrf_) &&
        LOAD(openblas_set_num_threads) && LOAD(blas_memory_alloc) && LOAD(blas_memory_free))
        blas.openblas_set_num_threads(1);
    else
        snprintf(blas.failure, sizeof(blas.failure), "%s", dlerror());
}

static QuernStatus check_room(int threads, QuernError *err) {
    const size_t size = (size_t)(threads - blas.n_buffers) * BUFFER_BYTES;
    void *pages = qn_pages_alloc(size);
    qn_pages_free(pages, size);
    if (pages) return QUERN_OK;
    qn_error_set(err, QUERN_ERR_MEMORY, "OpenBLAS: out of memory: it needs %d MiB for %d thread%s",
                 threads * (BUFFER_BYTES >> 20), threads, threads == 1 ? "" : "s");
    qn_error_hint(err, "raise the limit on memory (ulimit -v or -d)%s",
                  threads == 1 ? "" : ", or use fewer threads");
    return QUERN_ERR_MEMORY;
}

/* OpenBLAS retries for ever when it cannot map a buffer. So it is made to take all that it will
 * need now, just after they were seen to fit. */
static QuernStatus claim_buffers(int threads, QuernError *err) {
    void *buffers[MAX_BLAS_THREADS];
    TRY(check_room(threads, err));
    for (int i = 0; i < threads; i++) buffers[i] = blas.blas_memory_alloc(0);
    for (int i = 0; i < threads; i++) blas.blas_memory_free(buffers[i]);
    blas.n_buffers = threads;
    return QUERN_OK;
}

QuernStatus qn_blas_open(int threads, QuernError *err) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    if (!QN_HAVE_OPENBLAS)
        return FAIL(err, QUERN_ERR_UNSUPPORTED, "calibration: quern was built without OpenBLAS");
    if (threads <= blas.n_buffers) return QUERN_OK;
    TRY(check_room(threads, err)); /* an OpenMP build maps a buffer as it loads */
    pthread_once(&once, load);
    if (*blas.failure) return FAIL(err, QUERN_ERR_UNSUPPORTED, "OpenBLAS: %s", blas.failure);
    return claim_buffers(threads, err);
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

/* One block of columns, whose diagonal block is factored. */
typedef struct Elimination {
    float *matrix;
    int n, first;
} Elimination;

static float *entry(const Elimination *e, int row, int col) {
    return e->matrix + (size_t)row * e->n + col;
}

/* The blocks of rows below it count from the last, which has the most to update. */
static int block_top(const Elimination *e, int task) {
    return (DIV_UP(e->n, FACTOR_BLOCK) - 1 - task) * FACTOR_BLOCK;
}

static void solve_block(void *arg, int task, int thread) {
    const Elimination *e = arg;
    const int top = block_top(e, task);
    (void)thread;
    blas.cblas_strsm(ROW_MAJOR, RIGHT, LOWER, TRANSPOSED, NON_UNIT, MIN(FACTOR_BLOCK, e->n - top),
                     FACTOR_BLOCK, 1, entry(e, e->first, e->first), e->n, entry(e, top, e->first),
                     e->n);
}

static void update_block(void *arg, int task, int thread) {
    const Elimination *e = arg;
    const int top = block_top(e, task), height = MIN(FACTOR_BLOCK, e->n - top);
    const int next = e->first + FACTOR_BLOCK;
    const float *own = entry(e, top, e->first);
    (void)thread;
    qn_add_product(entry(e, top, next), e->n, height, top - next, FACTOR_BLOCK, -1,
                   (Operand){own, e->n, false}, (Operand){entry(e, next, e->first), e->n, true});
    blas.cblas_ssyrk(ROW_MAJOR, LOWER, AS_IS, height, FACTOR_BLOCK, -1, own, e->n, 1,
                     entry(e, top, top), e->n);
}

bool qn_cholesky(float *matrix, int n, Pool *pool) {
    for (Elimination e = {matrix, n, 0}; e.first < n; e.first += FACTOR_BLOCK) {
        const int width = MIN(FACTOR_BLOCK, n - e.first);
        const int n_below = DIV_UP(n - e.first - width, FACTOR_BLOCK);
        int problem;
        /* LAPACK sees the transpose. */
        blas.spotrf_("U", &width, entry(&e, e.first, e.first), &n, &problem, 1);
        if (problem) return false;
        if (!n_below) break;
        qn_pool_deal(pool, n_below, solve_block, &e);
        qn_pool_deal(pool, n_below, update_block, &e);
    }
    return true;
}

void qn_solve_lower(const float *lower, int n, bool transposed, float *b, int stride, int k) {
    blas.cblas_strsm(ROW_MAJOR, LEFT, LOWER, transposed ? TRANSPOSED : AS_IS, UNIT, n, k, 1, lower,
                     n, b, stride);
}
