/* The flags that tools share. Include a table in your own with {.group = TABLE}. */
#pragma once

#include "cli/tool.h"

/* flags_model.c, which needs no back end */

extern const Option model_options[]; /* -m, -hf */
extern const Option hub_options[];   /* the rest of them: -hff -hft --offline */

/* Sets *path to what -m names, or to what -hf fetches; it lasts until the tool ends. These return
 * an exit status, and have reported any failure. */
int find_model(const char **path, bool vocab_only);

/* Fetches "OWNER/NAME[:TYPE]", showing progress. The caller frees *path. The second takes a `file`,
 * which may be NULL, in the place of the type. */
int fetch_model(char **path, const char *spec, bool vocab_only);
int fetch_model_file(char **path, const char *spec, const char *file);

extern const char *flag_hub_file; /* -hff, or NULL */

extern const Option thread_options[]; /* -t */
extern int32_t flag_threads;          /* 0 or -1 ask for the default */

/* What -t asks for, with the default worked out. */
int thread_count(void);

/* flags_cpus.c */

extern const Option cpu_options[];       /* -t -C -Cr --cpu-strict --numa */
extern const Option batch_cpu_options[]; /* -tb -Cb -Crb --cpu-strict-batch */
extern const Option priority_options[];  /* --prio, which cpu_options include */

/* Applies --prio, as set_cpu_flags() does. Call it before any thread starts. */
void set_priority(void);

#define NUMA_HELP                                                                                  \
    "spread threads and weights over the NUMA nodes, keep to the node that the process started "   \
    "on, or leave both to numactl"

void set_cpu_flags(QuernModelParams *model, QuernContextParams *context);

/* flags_adapter.c */

extern const Option adapter_options[]; /* --lora, --lora-scaled */

/* In the order given. */
const QuernAdapter *flag_adapters(size_t *count);

/* flags_override.c */

struct Source;

extern const Option override_options[];     /* --override-kv, --rope-scaling and its kin */
extern const Option key_override_options[]; /* the first alone */

/* Sets one KEY=TYPE:VALUE in a Gguf. */
OptionCall parse_key_override;

/* qn_source_open() and quern_vocab_open() with those flags applied, so not for a draft model. */
QuernStatus open_model_source(struct Source **source, const char *path, QuernError *err);
QuernStatus open_model_vocab(QuernVocab **vocab, const char *path, QuernError *err);

/* Applies them to a source that was made in another way. */
QuernStatus override_model(struct Source *source, QuernError *err);

/* Those that were given, as a command line for the caller to free; or NULL if there are none. */
char *describe_overrides(void);

/* flags_engine.c */

struct DeviceInfo;

/* -t -c -b -ub -ctk -ctv -fa -dev --list-devices -ngl --isa --lora, and llama.cpp's related flags.
 * A tool that reads some of them in its own way lists its own rows first. */
extern const Option engine_options[];

/* Parts of engine_options. */
extern const Option device_options[]; /* -dev --list-devices -ngl --isa */
extern const Option lock_options[];   /* --mlock -lm, which load_model() applies */

extern const char *const cache_type_names[], *const isa_names[];

/* Tools that gather statistics have a row of their own, which starts at "on". */
#define BF16_INPUTS_OPTION(target, usual)                                                          \
    {                                                                                              \
        .names = "--bf16-inputs", .value = "MODE", OPT_INDEX(target, CHOICES("off", "on")),        \
        .initial = (usual),                                                                        \
        .help = "round the inputs of BF16 weights to BF16, which is less exact and lets a CPU "    \
                "use AVX512-BF16"                                                                  \
    }

typedef struct EngineFlags {
    QuernModelParams model;
    QuernContextParams context; /* its length is 0 without -c */
    int32_t batch;              /* the most rows for one quern_eval() */
} EngineFlags;

EngineFlags engine_flags(void);

/* Fills a `const char *`, for -dev and for a draft model's device. */
OptionCall parse_device;

/* What -dev names, or NULL. */
const char *flag_device(void);

/* Our spelling of a device's name, which may lie in `device`; NULL if there is none such. */
const char *device_named(struct DeviceInfo *device, const char *name);

/* Values of -ngl, as llama.cpp numbers them. The parser fills an int32_t. */
enum { GPU_LAYERS_AUTO = -1, GPU_LAYERS_ALL = -2 };
QuernStatus parse_gpu_layers(void *target, const char *value, QuernError *err);

/* With no device named it takes a GPU if there is one, unless `params` name an instruction set. */
void set_offload(QuernModelParams *params, const char *device, int32_t layers);

/* Replaces the name in `params` with the device's own, which lies in `device`. For "auto" it shows
 * a self-test's progress, and warns once of a GPU that was passed over. */
QuernStatus settle_device(QuernModelParams *params, struct DeviceInfo *device, QuernError *err);

/* qn_model_load(), leaving room for this context and telling the user what a GPU could not take. */
QuernStatus load_model(QuernModel **model, struct Source *source, QuernModelParams params,
                       const QuernContextParams *context, QuernError *err);
