/* llama.cpp's flags for where a model's threads run. */
#include <errno.h>
#include <string.h>
#include <sys/resource.h>

#include "base/affinity.h"
#include "base/os.h"
#include "common/flags.h"

/* A mask and a range add up. */
typedef struct CpuFlags {
    CpuSet set;
    char mask[CPU_MASK_SIZE];
    int32_t strict;
} CpuFlags;

static CpuFlags single, batch;
static int32_t batch_threads, priority;
static const char *numa;

static QuernStatus add_mask(void *set, const char *value, QuernError *err) {
    return qn_add_cpu_mask(set, value, err);
}

static QuernStatus add_range(void *set, const char *value, QuernError *err) {
    return qn_add_cpu_list(set, value, err);
}

const Option priority_options[] = {
    {.names = "--prio",
     .value = "N",
     OPT_INT(&priority, -1, 3),
     .initial = "0",
     .help = "the priority of the process: -1 low, 0 as it was started, 1 to 3 higher"},
    {0},
};

void set_priority(void) {
    static const int nice_values[] = {5, 0, -5, -10, -20};
    if (priority && setpriority(PRIO_PROCESS, 0, nice_values[priority + 1]))
        report_warning("--prio %d: %s, so the priority stays as it is", priority, strerror(errno));
    priority = 0;
}

const Option cpu_options[] = {
    {.names = "-t --threads",
     .value = "N",
     OPT_INT(&flag_threads, -1, MAX_THREADS),
     .help = "threads (default: the performance cores that this process may use)"},
    {.names = "-C --cpu-mask",
     .value = "HEX",
     OPT_CALL(add_mask, &single.set),
     .help = "the CPUs that threads may use, with CPU 0 in the lowest bit"},
    {.names = "-Cr --cpu-range",
     .value = "LO-HI",
     OPT_CALL(add_range, &single.set),
     .help = "add these CPUs to the mask"},
    {.names = "--cpu-strict",
     .value = "0|1",
     OPT_INT(&single.strict, 0, 1),
     .initial = "0",
     .help = "pin each thread to one CPU of the mask"},
    {.names = "--numa",
     .value = "MODE",
     OPT_STRING(&numa),
     .choices = qn_numa_names,
     .help = NUMA_HELP},
    {.group = priority_options},
    {0},
};

const Option batch_cpu_options[] = {
    {.names = "-tb --threads-batch",
     .value = "N",
     OPT_INT(&batch_threads, -1, MAX_THREADS),
     .help = "threads for prompts and batches (default: -t if given, or else all physical cores)"},
    {.names = "-Cb --cpu-mask-batch",
     .value = "HEX",
     OPT_CALL(add_mask, &batch.set),
     .help = "the CPUs for prompts and batches (default: as -C)"},
    {.names = "-Crb --cpu-range-batch",
     .value = "LO-HI",
     OPT_CALL(add_range, &batch.set),
     .help = "add these CPUs to that mask"},
    {.names = "--cpu-strict-batch",
     .value = "0|1",
     OPT_INT(&batch.strict, 0, 1),
     .help = "pin the threads for prompts and batches (default: as --cpu-strict)"},
    {0},
};

void set_cpu_flags(QuernModelParams *model, QuernContextParams *context) {
    set_priority();
    qn_write_cpu_mask(single.mask, &single.set);
    qn_write_cpu_mask(batch.mask, count_cpus(&batch.set) ? &batch.set : &single.set);
    if (!option_given("--cpu-strict-batch")) batch.strict = single.strict;
    model->threads = context->threads = MAX(flag_threads, 0);
    model->cpus = context->cpus = (QuernCpus){single.mask, single.strict, numa};
    context->batch_cpus = (QuernCpus){batch.mask, batch.strict, numa};
    context->batch_threads = batch_threads;

    /* 0 and -1 ask for all cores, whatever -t says. A bad mask is reported by the context. */
    if (batch_threads > 0 || !option_given("--threads-batch")) return;
    Affinity all;
    const bool failed = qn_affinity_init(&all, 0, ALL_CORES, context->batch_cpus, NULL);
    context->batch_threads = failed ? 0 : all.threads;
}
