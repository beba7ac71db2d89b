/* Steps of training, the held-out loss, and which adapter is kept. */
#pragma once

#include "train/optimizer.h"
#include "train/packing.h"

enum { MAX_TRAIN_STEPS = 10000000 };

typedef struct TrainParams {
    Optimizer optimizer;
    RateSchedule schedule;
    StepLimits limits;
    int32_t max_rows;   /* of a pass */
    int32_t eval_every; /* the start and the last step are evaluated too */
    bool shuffles, keeps_last;
    uint64_t seed;

    /* Asked before each pass. If it says so, the call that was under way has no effect. */
    bool (*should_stop)(void);
} TrainParams;

/* These three are saved as they are, so a change to one needs a new version of the state. */

/* Means over the target tokens, in nats; NaN where there is none. */
typedef struct Losses {
    double training, held_out;
} Losses;

typedef struct StepReport {
    double rate, gradient_norm, epoch, seconds;
    int64_t n_rows, n_targets;
} StepReport;

typedef struct TrainProgress {
    int32_t step;      /* how many are done */
    int32_t judged;    /* the last one that qn_loop_judge() saw, or -1 */
    int32_t kept_step; /* the one that `kept` is from, or -1 */
    int32_t zero;
    StepReport last;
} TrainProgress;

typedef struct TrainLoop {
    TrainParams params;
    Learner *learner;
    Parameters *parameters;
    Loader loader, held_out;
    Packer packer;

    TrainProgress progress;
    Losses *losses; /* at the start, and of each step so far */
    float *moments;
    float *kept; /* the best values, or else the latest that gave a finite loss */

    bool stopped;  /* by should_stop(); it cannot go on */
    bool diverged; /* the failure was a number that is not finite; `kept` is still good */
} TrainLoop;

/* How many steps these epochs have, or `most` if that is less. */
QuernStatus qn_count_steps(const Dataset *data, const TrainParams *params, int32_t n_epochs,
                           int32_t most, int32_t *n_steps, QuernError *err);

/* The learner and the data must outlast it. Free it even after a failure. */
QuernStatus qn_loop_init(TrainLoop *t, Learner *learner, const Dataset *data,
                         const TrainParams *params, QuernError *err);
void qn_loop_free(TrainLoop *t);

static inline bool keeps_best(const TrainLoop *t) {
    return t->held_out.count && !t->params.keeps_last;
}

/* Whether the held-out loss, if there is one, is taken after the latest step. */
static inline bool is_milestone(const TrainLoop *t) {
    const int32_t step = t->progress.step;
    return step % t->params.eval_every == 0 || step == t->params.schedule.n_steps;
}

/* Comes before the first step and after each: it evaluates when that is due, and updates `kept`. */
QuernStatus qn_loop_judge(TrainLoop *t, QuernError *err);

QuernStatus qn_loop_step(TrainLoop *t, QuernError *err);
