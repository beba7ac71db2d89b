/* A stand-in for CUDA's runtime. Work waits in its stream for as long as it may,
 * and new memory is full of NaNs. These environment variables steer it:
 *
 * EMULATED_CARDS      how many there are
 * EMULATED_MEMORY     the device's bytes
 * EMULATED_DRIVER     the driver's version, or 0 for none
 * EMULATED_SHARED     the most shared memory of a block
 * EMULATED_BACKWARDS  1 runs blocks, warps and lanes from last to first
 * EMULATED_FAIL       the number of the first call that fails, as all after it do
 * EMULATED_COUNT      1 prints the numbers of calls at the end, and 2 each kernel's name too
 * EMULATED_SERIAL     the first card's, from which the others' count up
 * EMULATED_FAULT      what is the matter with the first card:
 *                       integrated  it shares the host's memory
 *                       foreign     no kernel was compiled for it
 *                       inexact     its results are too large by a thousandth
 *                       crash       a launch kills the process
 *                       hang        a launch never returns
 *                       stall       the first launch stops the process until it is continued
 *                       a kernel    the last block of each of its grids does not run */
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include <atomic>
#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <vector>

#include "backends/gpu/args.h"
#include "cuda_runtime_api.h"
#include "fibers.h"

enum { DRIVER = 13000 };

struct Launches {
    std::deque<std::function<void()>> work;
};

struct Stream : Launches {
    uint64_t n_done;
    Launches *capture;
};

struct Event {
    Stream *stream;
    uint64_t place;
};

static size_t setting(const char *name, size_t usual) {
    const char *value = getenv(name);
    return value ? strtoull(value, NULL, 10) : usual;
}

static thread_local int current_card;
static std::atomic<bool> hangs;

static bool has_fault(int card, const char *name) {
    const char *fault = getenv("EMULATED_FAULT");
    return card == 0 && fault && !strcmp(fault, name);
}

extern "C" bool emulation_hangs() {
    return hangs;
}

static struct Counts {
    size_t calls, kernels, captures, graphs, waits;

    ~Counts() {
        if (setting("EMULATED_COUNT", 0))
            fprintf(stderr, "%zu calls, %zu kernels, %zu captures, %zu graphs, %zu waits\n", calls,
                    kernels, captures, graphs, waits);
    }
} counts;

static std::mutex lock;
static std::map<void *, size_t> allocations;
static size_t held;

/* A call that frees something does so even though it fails. */
#define ENTER const std::lock_guard<std::mutex> guard(lock)
#define BEGIN                                                                                      \
    ENTER;                                                                                         \
    if (outcome()) return cudaErrorLaunchFailure

static cudaError_t outcome() {
    return counts.calls++ >= setting("EMULATED_FAIL", SIZE_MAX) ? cudaErrorLaunchFailure
                                                                : cudaSuccess;
}

static cudaError_t queue(Stream *stream, std::function<void()> work) {
    (stream->capture ? stream->capture : stream)->work.push_back(std::move(work));
    return cudaSuccess;
}

static void drain(Stream *stream, uint64_t until) {
    for (; stream->n_done < until && !stream->work.empty(); stream->n_done++) {
        stream->work.front()();
        stream->work.pop_front();
    }
}

const char *cudaGetErrorString(cudaError_t error) {
    static const char *const strings[] = {
        "none",       "invalid value", "out of memory",   "planted fault",
        "old driver", "no device",     "no kernel image", "invalid function"};
    return strings[error];
}

cudaError_t cudaGetDeviceCount(int *count) {
    *count = setting("EMULATED_CARDS", 1);
    if (setting("EMULATED_DRIVER", DRIVER) < DRIVER) return cudaErrorInsufficientDriver;
    return *count ? cudaSuccess : cudaErrorNoDevice;
}

cudaError_t cudaDriverGetVersion(int *version) {
    *version = setting("EMULATED_DRIVER", DRIVER);
    return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp *properties, int card) {
    *properties = {};
    properties->uuid.bytes[15] = (char)(setting("EMULATED_SERIAL", 0) + card);
    properties->integrated = has_fault(card, "integrated");
    snprintf(properties->name, sizeof(properties->name), "host emulation");
    int count;
    return cudaGetDeviceCount(&count);
}

/* A card of compute capability 7.5 has the least shared memory. */
cudaError_t cudaDeviceGetAttribute(int *value, int attribute, int) {
    BEGIN;
    *value = attribute == cudaDevAttrMultiProcessorCount ? 2 : setting("EMULATED_SHARED", 64 << 10);
    return cudaSuccess;
}

cudaError_t cudaSetDevice(int card) {
    current_card = card;
    return cudaSuccess;
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes *, const void *) {
    return has_fault(current_card, "foreign") ? cudaErrorNoKernelImageForDevice : cudaSuccess;
}

cudaError_t cudaFuncSetAttribute(const void *function, int, int value) {
    BEGIN;
    ((HostKernel *)function)->shared_limit = value;
    return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t *free_bytes, size_t *total) {
    ENTER;
    *total = setting("EMULATED_MEMORY", (size_t)4 << 30);
    *free_bytes = *total - held;
    return cudaSuccess;
}

cudaError_t cudaMalloc(void **memory, size_t size) {
    BEGIN;
    const size_t granule = 2 << 20;
    const size_t taken = size > granule / 2 ? (size + granule - 1) / granule * granule : size;
    if (held + taken > setting("EMULATED_MEMORY", (size_t)4 << 30) || !(*memory = malloc(size)))
        return cudaErrorMemoryAllocation;
    memset(*memory, 0xff, size);
    held += allocations[*memory] = taken;
    return cudaSuccess;
}

cudaError_t cudaFree(void *memory) {
    ENTER;
    held -= allocations.at(memory);
    allocations.erase(memory);
    free(memory);
    return outcome();
}

cudaError_t cudaMallocHost(void **memory, size_t size) {
    BEGIN;
    return (*memory = malloc(size)) ? cudaSuccess : cudaErrorMemoryAllocation;
}

cudaError_t cudaFreeHost(void *memory) {
    free(memory);
    return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t size, int kind,
                            cudaStream_t stream) {
    BEGIN;
    const bool inexact = kind == cudaMemcpyDeviceToHost && has_fault(current_card, "inexact");
    return queue(stream, [=] {
        memcpy(to, from, size);
        for (size_t i = 0; inexact && i < size / sizeof(float); i++) ((float *)to)[i] *= 1.001f;
    });
}

cudaError_t cudaMemsetAsync(void *to, int value, size_t size, cudaStream_t stream) {
    BEGIN;
    return queue(stream, [=] { memset(to, value, size); });
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t *stream, unsigned) {
    BEGIN;
    *stream = new Stream();
    return cudaSuccess;
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
    delete stream;
    return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
    BEGIN;
    if (stream->capture) return cudaErrorInvalidValue;
    counts.waits++;
    drain(stream, UINT64_MAX);
    return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned) {
    BEGIN;
    *event = new Event();
    return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
    delete event;
    return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
    BEGIN;
    *event = {stream, stream->n_done + stream->work.size()};
    return cudaSuccess;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
    BEGIN;
    if (event->stream) drain(event->stream, event->place);
    return cudaSuccess;
}

cudaError_t cudaLaunchKernel(const void *function, dim3 grid, dim3 block, void **parameters,
                             size_t shared_bytes, cudaStream_t stream) {
    BEGIN;
    const HostKernel *kernel = (const HostKernel *)function;
    if (!grid.x || grid.x > INT32_MAX || shared_bytes > (size_t)kernel->shared_limit)
        return cudaErrorInvalidValue;
    const Push push = *(const Push *)parameters[0];
    const uint8_t *bytes = (const uint8_t *)parameters[1];
    const std::vector<uint8_t> job(bytes, bytes + kernel->job_size);
    const bool backwards = setting("EMULATED_BACKWARDS", 0);
    const uint32_t n_blocks = grid.x - has_fault(current_card, kernel->name);
    if (has_fault(current_card, "crash")) raise(SIGKILL);
    if (has_fault(current_card, "stall") && !counts.kernels) raise(SIGSTOP);
    while ((hangs = has_fault(current_card, "hang"))) pause();
    if (setting("EMULATED_COUNT", 0) == 2) fprintf(stderr, "launched %s\n", kernel->name);
    counts.kernels++;
    return queue(stream, [=] {
        run_grid(kernel, &push, job.data(), n_blocks, block.x, shared_bytes, backwards);
    });
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, int) {
    BEGIN;
    counts.captures++;
    stream->capture = new Launches();
    return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t *graph) {
    ENTER;
    const cudaError_t error = outcome();
    if (error)
        delete stream->capture;
    else
        *graph = stream->capture;
    stream->capture = NULL;
    return error;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t *ready, cudaGraph_t graph,
                                          unsigned long long) {
    BEGIN;
    *ready = new Launches(*graph);
    return cudaSuccess;
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
    ENTER;
    delete graph;
    return outcome();
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t graph) {
    return cudaGraphDestroy(graph);
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t graph, cudaStream_t stream) {
    BEGIN;
    counts.graphs++;
    for (const auto &work : graph->work) queue(stream, work);
    return cudaSuccess;
}
