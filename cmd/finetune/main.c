/* quern-finetune: a LoRA adapter from a model of any type and some examples. */
#include <signal.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/clock.h"
#include "common/input.h"
#include "common/outputs.h"
#include "job.h"

static volatile sig_atomic_t caught_signal;

static void on_signal(int number) {
    if (!caught_signal) caught_signal = number;
}

static bool should_stop(void) {
    return caught_signal;
}

/* The same signal again ends the run at once, but for SIGPIPE, which comes with every write once
 * Ctrl-C has ended a `tee`. One that was ignored, as under nohup, stays so. */
static void catch_signals(void) {
    static const int numbers[] = {SIGINT, SIGTERM, SIGHUP, SIGPIPE};
    for (size_t i = 0; i < COUNT(numbers); i++) {
        struct sigaction ours = {.sa_handler = on_signal, .sa_flags = SA_RESTART};
        if (numbers[i] != SIGPIPE) ours.sa_flags |= SA_RESETHAND;
        struct sigaction before;
        if (!sigaction(numbers[i], NULL, &before) && before.sa_handler != SIG_IGN)
            sigaction(numbers[i], &ours, NULL);
    }
}

/* An adapter to start from has its own rank and alpha, so the flags can only repeat them. */
static QuernStatus check_start(const Parameters *p, QuernError *err) {
    const LearnerParams *given = &flags.learner;
    if (option_typed("--alpha") && p->alpha != given->alpha)
        return FAIL(err, QUERN_ERR_ARGUMENT, "--alpha: %s has %g", given->start, p->alpha);
    for (int i = 0; i < p->n && option_typed("--rank"); i++)
        if (text_ends(text_of(p->each[i].name), TEXT(".lora_b")) &&
            p->each[i].dims[0] != given->rank)
            return FAIL(err, QUERN_ERR_ARGUMENT, "--rank: %s has %lld", given->start,
                        (long long)p->each[i].dims[0]);
    return QUERN_OK;
}

/* llama.cpp finds a pair by its weight's name, which a tied output shares with the table. */
static void warn_of_tied_table(const Parameters *p) {
    for (int i = 0; i < p->n; i++)
        if (!strcmp(p->each[i].name, "token_embd.weight.lora_a"))
            report_warning("token_embd: is the model's output too, so llama.cpp will run this "
                           "adapter only once quern-quantize --lora has merged it");
}

static QuernStatus load(FinetuneJob *job, QuernError *err) {
    LearnerParams params = flags.learner;
    QuernContextParams threads = {0};
    set_cpu_flags(&params.model, &threads);
    if (threads.batch_threads > 0) params.model.threads = threads.batch_threads;
    params.model.cpus = threads.batch_cpus; /* every pass is a batch */
    params.max_rows = job->params.max_rows;
    params.seed = job->origin.seed;

    TRY(qn_adapter_file_keys(&job->adapter, job->source, err));
    Source *source = job->source;
    const bool is_tied = !qn_gguf_tensor(qn_source_gguf(source), "output.weight");
    job->source = NULL;
    TRY(qn_learner_new(&job->learner, source, &params, err));
    const Parameters *parameters = qn_learner_parameters(job->learner);
    if (params.start) TRY(check_start(parameters, err));
    if (is_tied) warn_of_tied_table(parameters);
    report_detail("%zu values to train, in %d matrices", parameters->count, parameters->n);
    TRY(qn_adapter_file_tensors(&job->adapter, parameters, err));
    job->params.should_stop = should_stop;
    return qn_loop_init(&job->loop, job->learner, &job->data, &job->params, err);
}

/* Leaves the loop stopped, or at its end. A failed write to standard output stops it too. */
static QuernStatus train(FinetuneJob *job, QuernError *err) {
    TrainLoop *t = &job->loop;
    const TrainProgress *p = &t->progress;
    job->start_step = p->step;
    if (p->step) report_note("resuming after step %d", p->step);
    while (!t->stopped && p->judged < t->params.schedule.n_steps) {
        show_progress(job);
        if (p->judged == p->step) {
            if (p->step == job->start_step) job->start_time = qn_seconds();
            TRY(qn_loop_step(t, err));
            if (t->stopped) break;
        }
        TRY(qn_loop_judge(t, err));
        if (t->stopped) break;
        TRY(print_step(job, err));
        save_if_due(job);
        t->stopped = !flush_output() && p->step < t->params.schedule.n_steps;
    }
    return QUERN_OK;
}

static QuernStatus finetune(FinetuneJob *job, QuernError *err) {
    TRY(find_saved_run(job, err));
    TRY(plan_run(job, err));
    if (flags.dry_run) {
        TRY(print_examples(job, err));
        print_plan(job);
        return QUERN_OK;
    }
    TRY(check_outputs(job, err));
    TRY(identify_run(job, err));
    TRY(load(job, err));
    TRY(begin_saving(job, err));
    catch_signals();
    print_plan(job);
    const QuernStatus status = train(job, err);
    progress_clear();
    if (job->loop.diverged) save_diverged(job, err);
    if (status) return status;
    if (job->loop.stopped) return save_stopped(job, err);
    TRY(save_finished(job, err));
    print_outcome(job);
    return QUERN_OK;
}

static void close_job(FinetuneJob *job) {
    qn_loop_free(&job->loop);
    qn_learner_free(job->learner);
    qn_source_close(job->source);
    qn_gguf_close(&job->adapter);
    qn_file_unmap(&job->saved.file);
    qn_dataset_free(&job->data);
    qn_chat_close(job->reader.chat);
    json_decref(job->reader.variables);
    quern_vocab_close(job->vocab);
    for (size_t i = 0; i < COUNT(job->claims); i++)
        if (job->claims[i] >= 0) close(job->claims[i]);
    free(job->inputs.data);
    free(job->settings.data);
}

static int run(int n_operands, char **operands) {
    (void)n_operands;
    (void)operands;
    FinetuneJob job = {.model_path = flags.shape, .claims = {-1, -1}};
    QuernError err;
    int status = check_flags();
    /* A download should not come before the news that a path is wrong. */
    if (!status && !flags.shape && input_check(flags.data, &err)) status = report_error(&err);
    if (!status && flags.output && check_output(flags.output, &err)) status = report_error(&err);
    if (!status && !flags.shape) status = find_model(&job.model_path, false);
    if (!status && finetune(&job, &err)) status = report_error(&err);
    close_job(&job);
    if (caught_signal) {
        flush_output();
        signal(caught_signal, SIG_DFL);
        raise(caught_signal); /* so that a shell's loop stops too */
    }
    return status;
}

static const Section sections[] = {
    {"Data",
     "Plain text is cut into windows of -c tokens. In JSON lines each object is an example, of one "
     "of these forms:\n\n"
     "  {\"text\": \"...\"}\n"
     "  {\"prompt\": \"...\", \"completion\": \"...\"}\n"
     "  {\"messages\": [{\"role\": \"user\", \"content\": \"...\"}, ...]}\n\n"
     "The loss falls on a text, on a completion and on the assistant's turns, each with its end "
     "token. Messages go through the model's chat template, so that every answer follows the ids "
     "that it would at inference. All of the data is checked before the weights load. "
     "docs/finetuning.md has the rules and the limits."},
    {"Output",
     "The adapter is the one with the lowest held-out loss, or the last if nothing is held out. "
     "For one seed its bytes depend on neither the threads nor the CPU.\n\n"
     "With --json, standard output gets one object for each step, with step, loss, "
     "tokens_per_second, steps, epoch, lr, grad_norm (before clipping), tokens, targets and "
     "seconds. A step that was evaluated has val_loss and kept_step too, and the first has "
     "start_val_loss.\n\n"
     "A dry run prints each example with its targets in guillemets. With --json that is an object "
     "with line, held_out, tokens, labels (-100 where there is no loss) and targets (as text)."},
    {"Stopping and resuming",
     "The run is saved to ADAPTER.state once a minute, and after the current pass on SIGINT, "
     "SIGTERM, SIGHUP or a closed pipe. The same command with --resume then ends with the same "
     "bytes. State from "
     "another model, other data or other settings is refused, and so is a new run while there is "
     "state, unless --restart is given. The state is removed at the end.\n\n"
     "Each save also writes the adapter so far. If the output existed when the run began, that "
     "file stays until the end, and saves go to an unused name, ADAPTER.partial_1. A loss or "
     "gradient that is not finite ends the run with status 1, and the last good adapter is "
     "written there too."},
    {0},
};

static const Example examples[] = {
    {"See what the loss will fall on.", "quern-finetune -m model.gguf -f chats.jsonl --dry-run"},
    {"Train an adapter, and use it.",
     "quern-finetune -m model.gguf -f chats.jsonl -o adapter.gguf &&\n"
     "quern-generate -m model.gguf --lora adapter.gguf --chat -p 'Roll 2d6' -n 40"},
    {"Learn from a text, in a command that can be stopped and given again.",
     "quern-finetune -m model.gguf -f text.txt -o style.gguf --epochs 1 --resume --plot loss.svg"},
    {0},
};

static const Tool tool = {
    .name = "finetune",
    .summary = "train a LoRA adapter on a quantized model",
    .usage = "[options] -m MODEL -f DATA -o ADAPTER\n"
             "[options] --shape NAME",
    .description = "Trains an adapter on the CPU, while the model's weights stay as they are "
                   "stored. quern and llama.cpp take the result as --lora, and quern-quantize "
                   "--lora merges it into the model.",
    .sections = sections,
    .examples = examples,
    .options = finetune_options,
    .run = run,
};

int main(int argc, char **argv) {
    return tool_main(&tool, argc, argv);
}
