/* Finds, opens and closes cards. */
#include "card.h"

#include <dlfcn.h>
#include <link.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>

#include "backends/gpu/ops.h"
#include "backends/gpu/uuid.h"

/* Of the CUDA that the driver supports; 0 if its library is missing. */
static int driver_version(void) {
    int version;
    return cudaDriverGetVersion(&version) ? 0 : version;
}

/* Many releases of the driver have one version of CUDA, so its library's file stands for it. */
static struct stat driver_file(void) {
    struct stat file = {0};
    struct link_map *map;
    void *library = dlopen("libcuda.so.1", RTLD_LAZY);
    if (!library) return file;
    if (!dlinfo(library, RTLD_DI_LINKMAP, &map)) stat(map->l_name, &file);
    dlclose(library);
    return file;
}

static void identify(DeviceInfo *info, const struct cudaDeviceProp *properties) {
    char uuid[UUID_TEXT_SIZE];
    const struct stat file = driver_file();
    format_uuid(uuid, properties->uuid.bytes);
    snprintf(info->identity, sizeof(info->identity), "card %s, driver %d (%lld bytes, dated %lld)",
             uuid, driver_version(), (long long)file.st_size, (long long)file.st_mtime);
}

static cudaError_t try_card(int index, DeviceInfo *info) {
    struct cudaDeviceProp properties;
    struct cudaFuncAttributes attributes;
    size_t total;
    cudaError_t result = cudaGetDeviceProperties(&properties, index);
    snprintf(info->description, sizeof(info->description), "%.127s",
             result ? "NVIDIA" : properties.name);
    if (!result) result = cudaSetDevice(index);
    if (!result) result = cudaMemGetInfo(&info->free_memory, &total);
    if (!result) result = cudaFuncGetAttributes(&attributes, qn_cuda_norm.function);
    if (result) return result;
    info->is_gpu = true;
    info->is_discrete = !properties.integrated;
    identify(info, &properties);
    return cudaSuccess;
}

/* With no driver there are no devices. One that is too old shows as a card, to say so. */
static int count_cards(void) {
    int count;
    const cudaError_t result = cudaGetDeviceCount(&count);
    if (!result) return count;
    return result == cudaErrorInsufficientDriver && driver_version();
}

static const char *why_no_cards(void) {
    int count;
    if (!driver_version()) return "its driver's library, libcuda.so.1, was not found";
    const cudaError_t result = cudaGetDeviceCount(&count);
    return cudaGetErrorString(result ? result : cudaErrorNoDevice);
}

static const char *trouble_of(cudaError_t result) {
    if (result == cudaErrorNoKernelImageForDevice || result == cudaErrorInvalidDeviceFunction)
        return "this build has no code for its architecture (see the build option cuda-archs)";
    return result ? cudaGetErrorString(result) : NULL;
}

/* A card that this build has no code for, or that is taken, is listed with its trouble. */
static bool describe_card(int index, DeviceInfo *info) {
    if (index >= count_cards()) return false;
    *info = (DeviceInfo){.backend = "CUDA", .granule = 2 << 20, .is_nvidia = true};
    snprintf(info->name, sizeof(info->name), "cuda%d", index);
    info->trouble = trouble_of(try_card(index, info));
    return true;
}

bool qn_cuda_check(Card *card, cudaError_t result, const char *what) {
    if (result && !card->failure.status)
        qn_error_set(&card->failure,
                     result == cudaErrorMemoryAllocation ? QUERN_ERR_MEMORY : QUERN_ERR_IO,
                     "%s: %s: %s", card->name, what, cudaGetErrorString(result));
    return !result;
}

Card *qn_cuda_enter(Device *device) {
    Card *card = (Card *)device;
    pthread_mutex_lock(&card->lock);
    qn_cuda_check(card, cudaSetDevice(card->index), "selecting it");
    return card;
}

QuernStatus qn_cuda_leave(Card *card, QuernStatus status, QuernError *err) {
    if (card->failure.status && err) *err = card->failure;
    if (card->failure.status) status = card->failure.status;
    pthread_mutex_unlock(&card->lock);
    return status;
}

void qn_cuda_finish(Card *card) {
    if (card->stream) qn_cuda_check(card, cudaStreamSynchronize(card->stream), "waiting for work");
}

void qn_cuda_launch(Card *card, const CudaKernel *kernel, Push push, const void *job,
                    size_t n_blocks, size_t shared_bytes) {
    const dim3 grid = {MIN(n_blocks, UINT32_MAX), 1, 1}, block = {kernel->threads, 1, 1};
    void *parameters[] = {&push, (void *)job};
    (void)ATTEMPT(
        card,
        cudaLaunchKernel(kernel->function, grid, block, parameters, shared_bytes, card->stream),
        "launching a kernel");
}

static void set_up(Card *card) {
    const char *what = "opening it";
    (void)ATTEMPT(
        card,
        cudaDeviceGetAttribute(&card->multiprocessors, cudaDevAttrMultiProcessorCount, card->index),
        what);
    (void)ATTEMPT(card,
                  cudaDeviceGetAttribute(&card->shared_bytes,
                                         cudaDevAttrMaxSharedMemoryPerBlockOptin, card->index),
                  what);
    const CudaKernel *const large[] = {&qn_cuda_tile, &qn_cuda_attend_halves};
    for (size_t i = 0; i < COUNT(large); i++)
        (void)ATTEMPT(card,
                      cudaFuncSetAttribute(large[i]->function,
                                           cudaFuncAttributeMaxDynamicSharedMemorySize,
                                           card->shared_bytes),
                      what);
    (void)ATTEMPT(card, cudaStreamCreateWithFlags(&card->stream, cudaStreamNonBlocking), what);
    (void)ATTEMPT(card, cudaMallocHost((void **)&card->pinned, (size_t)N_STAGES * STAGE_BYTES),
                  what);
    for (int i = 0; i < N_STAGES; i++)
        (void)ATTEMPT(card, cudaEventCreateWithFlags(&card->emptied[i], cudaEventDisableTiming),
                      what);
}

/* Nobody is left to hear of a failure here. */
static void close_card(Device *device) {
    Card *card = qn_cuda_enter(device);
    qn_cuda_finish(card);
    for (int i = 0; i < N_STAGES && card->emptied[i]; i++) (void)cudaEventDestroy(card->emptied[i]);
    if (card->pinned) (void)cudaFreeHost(card->pinned);
    if (card->stream) (void)cudaStreamDestroy(card->stream);
    qn_cuda_leave(card, QUERN_OK, NULL);
    free(card);
}

static QuernStatus open_card(Device **out, int index, const QuernModelParams *params,
                             size_t weight_bytes, QuernError *err) {
    (void)params, (void)weight_bytes;
    Card *card = malloc(sizeof(*card));
    if (!card) return FAIL_MEMORY(err);
    *card = (Card){.base = {&qn_cuda_backend}, .index = index, .lock = PTHREAD_MUTEX_INITIALIZER};
    snprintf(card->name, sizeof(card->name), "cuda%d", index);
    set_up(qn_cuda_enter(&card->base));
    const QuernStatus status = qn_cuda_leave(card, QUERN_OK, err);
    if (status)
        close_card(&card->base);
    else
        *out = &card->base;
    return status;
}

const Backend qn_cuda_backend = {
    .describe = describe_card,
    .why_none = why_no_cards,
    .supports = qn_gpu_supports,
    .program_bytes = qn_gpu_scratch_bytes,
    .open = open_card,
    .close = close_card,
    .measure = qn_cuda_measure,
    .weight_new = qn_cuda_weight_new,
    .weight_free = qn_cuda_weight_free,
    .buffer_new = qn_cuda_buffer_new,
    .buffer_free = qn_cuda_buffer_free,
    .write = qn_cuda_write,
    .copy = qn_cuda_copy,
    .read = qn_cuda_read,
    .program_new = qn_cuda_program_new,
    .program_free = qn_cuda_program_free,
    .run = qn_cuda_run,
};
