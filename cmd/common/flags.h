/* The flags that tools share. Include a table in your own with {.group = TABLE}. */
#pragma once

#include "common/tool.h"

/* flags_model.c, which needs no back end */

extern const Option model_options[]; /* -m, -hf */

/* Sets *path to what -m names, or to what -hf fetches; it lasts until the tool ends. These return
 * an exit status, and have reported any failure. */
int find_model(const char **path, bool vocab_only);

/* Fetches "OWNER/NAME[:TYPE]", showing progress. The caller frees *path. */
int fetch_model(char **path, const char *spec, bool vocab_only);

extern const Option thread_options[]; /* -t */
extern int32_t flag_threads;          /* 0 or -1 ask for the default */

/* What -t asks for, with the default worked out. */
int thread_count(void);

/* flags_adapter.c */

extern const Option adapter_options[]; /* --lora, --lora-scaled */

/* In the order given. */
const QuernAdapter *flag_adapters(size_t *count);

/* flags_engine.c */

/* -t -c -b -ub -ctk -ctv -fa -dev --list-devices -ngl --isa --lora, and llama.cpp's related flags.
 * A tool that reads some of them in its own way lists its own rows first. */
extern const Option engine_options[];

/* Parts of engine_options. */
extern const Option device_options[]; /* -dev --list-devices -ngl --isa */
extern const Option llama_options[];  /* flags that are accepted without effect, or refused */

extern const char *const cache_type_names[], *const isa_names[];

typedef struct EngineFlags {
    QuernModelParams model;
    QuernContextParams context; /* its length is 0 without -c */
    int32_t batch;              /* the most rows for one quern_eval() */
} EngineFlags;

EngineFlags engine_flags(void);
