/* What the files of quern-finetune share. */
#pragma once

#include "common/flags.h"
#include "data.h"
#include "train/adapter_file.h"
#include "train/saved_run.h"

/* flags.c */

enum { REASONING_AUTO, REASONING_ON, REASONING_OFF };
enum { USUAL_WINDOW = 512, USUAL_MAX_LENGTH = 4096, USUAL_BATCH = 4, USUAL_EPOCHS = 3 };

/* A number that is negative, or else 0, asks for the default that plan.c works out. */
typedef struct FinetuneFlags {
    const char *data, *held_out, *output, *state, *plot, *shape, *type;
    const char *template, *template_file, *template_variables;
    int32_t context, reasoning, seed;
    int32_t epochs, steps, batch, batch_rows, pass_rows, keep, save_every;
    float val_split;
    bool dry_run, resume, restart;
    DataReader reader;
    LearnerParams learner;
    TrainParams train;
} FinetuneFlags;

extern FinetuneFlags flags;
extern const Option finetune_options[];

/* Returns an exit status, and has reported any fault. */
int check_flags(void);

typedef struct FinetuneJob {
    const char *model_path;
    Source *source; /* until the learner takes it */
    QuernVocab *vocab;
    Buffer inputs; /* of FileId */

    DataReader reader;
    Dataset data;
    DataTotals training, held_out;
    bool is_plain;

    TrainParams params;
    Learner *learner;
    TrainLoop loop;
    Gguf adapter;

    char state_path[PATH_MAX];   /* empty if none is kept */
    char partial_path[PATH_MAX]; /* where the adapter goes until the run ends; may be empty */
    int claims[2];  /* descriptors that hold the names of the output and the state, or -1 */
    SavedRun saved; /* its file is mapped while there is one to resume */
    RunOrigin origin;
    Buffer settings; /* of RunSetting */

    double start_time, next_save;
    int32_t start_step;
} FinetuneJob;

/* plan.c */

/* Reads the data, and settles every default that depends on it or on the model. */
QuernStatus plan_run(FinetuneJob *job, QuernError *err);

/* saves.c. These four come in this order, with the plan after the first and the loop made after
 * the third. */

QuernStatus find_saved_run(FinetuneJob *job, QuernError *err);
QuernStatus check_outputs(FinetuneJob *job, QuernError *err);
QuernStatus identify_run(FinetuneJob *job, QuernError *err);
QuernStatus begin_saving(FinetuneJob *job, QuernError *err);

/* Saves if that is due. A failure is only a warning, since the run may yet end well. */
void save_if_due(FinetuneJob *job);

/* Each ends a run: one that was told to stop, one that diverged, and one that is complete. The
 * second adds its advice to the failure. */
QuernStatus save_stopped(FinetuneJob *job, QuernError *err);
void save_diverged(FinetuneJob *job, QuernError *failure);
QuernStatus save_finished(FinetuneJob *job, QuernError *err);

/* print.c */

QuernStatus print_examples(const FinetuneJob *job, QuernError *err);
void print_plan(const FinetuneJob *job);
void show_progress(const FinetuneJob *job);
QuernStatus print_step(const FinetuneJob *job, QuernError *err);
void print_outcome(const FinetuneJob *job);

/* plot.c */

/* Writes the losses so far, and commits the file. */
QuernStatus write_loss_plot(OutputFile *file, const TrainLoop *t, const char *model,
                            QuernError *err);
