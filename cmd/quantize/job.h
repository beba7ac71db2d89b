/* What the parts of quern-quantize share. */
#pragma once

#include "base/output.h"

#include <assert.h>

#include "common/flags.h"
#include "common/outputs.h"
#include "export/export.h"
#include "model/hyper.h"
#include "model/source/derive.h"
#include "recipe/recipe.h"

/* names.c */

enum { MAX_PRESETS = 64 };

/* Of what quern can write. Each list ends with NULL. */
typedef struct Names {
    const char *types[N_TYPE_IDS + 1];
    const char *presets[MAX_PRESETS + 2]; /* and COPY */
    char phrase[MAX_PRESETS * 16];        /* those, as "Q8_0, Q6_K, ... or COPY" */
} Names;

extern Names names;

/* Fills `names`, before the command line is parsed. */
void list_names(void);

/* flags.c */

typedef struct Flags {
    Recipe recipe;
    Gguf keys; /* to set in the output */
    const char *imatrix, *recipe_in, *recipe_out, *sample_out, *overrides_file;
    StringList included, excluded; /* parts of the names of tensors to weight, or not to */
    bool pruned[MAX_LAYERS];
    bool allow_requantize, keep_split, dry_run, skip_errors, no_head;
} Flags;

extern Flags flags;
extern const Option type_options[], importance_options[], editing_options[], output_options[];

/* Refuses flags that do not go together. */
QuernStatus check_flags(QuernError *err);

/* Adds --tensor-type-file's overrides after the others. */
QuernStatus read_overrides(FileId *id, QuernError *err);

void free_flags(void);

enum { MAX_JOB_INPUTS = 8, MAX_RUNGS = MAX_PRESETS + 1 };

/* One output. The arrays have an entry for each of the model's tensors. */
typedef struct Rung {
    char name[32];        /* what {type} stands for; empty with --recipe */
    const Preset *preset; /* NULL for COPY, and where an option chooses the types */
    char output[PATH_MAX], recipe_path[PATH_MAX];
    const WeightType **types, **wanted; /* the second is from before any fallback */
    const WeightType **listed;          /* by --recipe */
    const WeightType **fixed;           /* under a budget, NULL where that decides */
    TensorError *errors;
    ExportParams params; /* points to these and to the job's */
    OutputFile *recipe_file;
    size_t size; /* of the output */
} Rung;

/* One model, and the ladder of outputs that are made from it; often a ladder of one. */
typedef struct QuantizeJob {
    const char *input;
    bool checks_output; /* false in a dry run that names none */
    Source *source;     /* with adapters merged and layers pruned */
    const Gguf *model;
    const WeightType **stored; /* each tensor's type in IN */
    const float **importance;
    float *importance_values;
    FileId inputs[MAX_JOB_INPUTS]; /* besides the model's files */
    size_t n_inputs;
    Affinity affinity;
    Rung *rungs;
    int n_rungs;
} QuantizeJob;

#define EACH_RUNG(rung, job)                                                                       \
    for (Rung * (rung) = (job)->rungs; (rung) < (job)->rungs + (job)->n_rungs; (rung)++)

/* A place for a file that no output may replace. */
static inline FileId *new_input(QuantizeJob *job) {
    assert(job->n_inputs < MAX_JOB_INPUTS);
    return &job->inputs[job->n_inputs++];
}

/* main.c */

/* Refuses what writing these rungs would refuse before its work. */
QuernStatus check_export(const QuantizeJob *job, const Rung *rungs, int n_rungs, QuernError *err);

/* Writes them and their recipes, in one pass over the model. */
QuernStatus write_rungs(const QuantizeJob *job, Rung *rungs, int n_rungs, QuernError *err);

/* operands.c */

enum { MAX_OPERANDS = 4 };

/* Reads IN [OUT] TYPE [THREADS], or IN OUT [THREADS] where a flag stands for TYPE, and names the
 * rungs and their files. */
QuernStatus take_operands(QuantizeJob *job, int n_operands, char **operands, bool has_type,
                          QuernError *err);

/* Whether a word is TYPE. A list is judged by its first item. */
bool is_type(const char *word);

/* Whether operands, of which the first is IN, include OUT. */
bool names_output(int n_operands, char **operands, bool has_type);

/* recipe.c */

/* Reads --recipe, if given, and fills in the types. `listed` is as in a Recipe. */
QuernStatus choose_types(QuantizeJob *job, Rung *rung, const WeightType *const *listed,
                         QuernError *err);

/* These do nothing without --save-recipe. */
QuernStatus open_recipe_file(const QuantizeJob *job, Rung *rung, QuernError *err);
QuernStatus write_recipe(const QuantizeJob *job, const Rung *rung, QuernError *err);

/* importance.c */

/* Reads --imatrix, if given, and matches it with the tensors that may be quantized. */
QuernStatus load_importance(QuantizeJob *job, QuernError *err);

/* report.c */

QuernStatus report_job(const QuantizeJob *job, QuernError *err);

/* Whether the report will have each tensor's error. */
bool reports_errors(const QuantizeJob *job);
