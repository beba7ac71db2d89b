/* What the parts of quern-quantize share. */
#pragma once

#include "base/output.h"

#include <assert.h>

#include "common/flags.h"
#include "export/export.h"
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
    const char *imatrix, *recipe_in, *recipe_out, *overrides_file;
    StringList included, excluded; /* parts of the names of tensors to weight, or not to */
    bool allow_requantize, keep_split, dry_run, skip_errors;
} Flags;

extern Flags flags;
extern const Option type_options[], importance_options[], output_options[];

/* Refuses flags that do not go together. */
QuernStatus check_flags(QuernError *err);

/* Adds --tensor-type-file's overrides after the others. */
QuernStatus read_overrides(FileId *id, QuernError *err);

void free_flags(void);

enum { MAX_JOB_INPUTS = 8 };

/* The arrays have an entry for each of the model's tensors. */
typedef struct QuantizeJob {
    const char *input, *output;
    bool checks_output; /* false in a dry run that names none */
    char default_output[PATH_MAX];
    Source *source;
    const Gguf *model;
    const WeightType **types, **wanted; /* the second is from before any fallback */
    const WeightType **listed;          /* by --recipe */
    const float **importance;
    float *importance_values;
    TensorError *errors;
    FileId inputs[MAX_JOB_INPUTS]; /* besides the model's files */
    ExportParams params;           /* points to the above */
    OutputFile *recipe_file;
    size_t size; /* of the output */
} QuantizeJob;

/* Keeps the outputs from replacing a file. */
static inline void protect_input(QuantizeJob *job, const char *path) {
    assert(job->params.n_inputs < MAX_JOB_INPUTS);
    if (path && qn_file_id(&job->inputs[job->params.n_inputs], path)) job->params.n_inputs++;
}

/* Refuses what writing the model would refuse before its work. */
static inline QuernStatus check_export(const QuantizeJob *job, QuernError *err) {
    return qn_export_check(job->source, job->checks_output ? job->output : NULL, &job->params, err);
}

/* operands.c */

enum { MAX_OPERANDS = 4 };

/* Reads IN [OUT] TYPE [THREADS], or IN OUT [THREADS] where a flag stands for TYPE. */
QuernStatus take_operands(QuantizeJob *job, int n_operands, char **operands, bool has_type,
                          QuernError *err);

/* Whether operands, of which the first is IN, include OUT. */
bool names_output(int n_operands, char **operands, bool has_type);

/* recipe.c */

/* Reads --recipe, if given, and fills in the types. */
QuernStatus choose_types(QuantizeJob *job, QuernError *err);

/* Whether two paths lead to one file, which need not exist yet. */
bool same_place(const char *a, const char *b);

/* These do nothing without --save-recipe. */
QuernStatus open_recipe_file(QuantizeJob *job, QuernError *err);
QuernStatus write_recipe(QuantizeJob *job, QuernError *err);

/* importance.c */

/* Reads --imatrix, if given, and matches it with the tensors that may be quantized. */
QuernStatus load_importance(QuantizeJob *job, QuernError *err);

/* report.c */

QuernStatus report_job(const QuantizeJob *job, QuernError *err);

/* Whether the report will have each tensor's error. */
bool reports_errors(const QuantizeJob *job);
