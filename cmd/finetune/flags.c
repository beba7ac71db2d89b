#include "common/outputs.h"
#include "job.h"
#include "model/source/peft.h"
#include "quant/presets.h"

FinetuneFlags flags = {
    .val_split = -1,
    .reader.parses_special = true,
    .train = {.shuffles = true, .schedule = {.peak = -1, .n_warmup = -1}},
};

#define FILE_OPTION(target) .value = "FILE", OPT_STRING(target), .complete = COMPLETE_FILE
#define OPTIMIZER(field) (&flags.train.optimizer.field)
#define SCHEDULE(field) (&flags.train.schedule.field)

const Option finetune_options[] = {
    {.group = model_options},
    {.names = "-f --file -bf --binary-file",
     FILE_OPTION(&flags.data),
     .help = "the data: plain text or JSON lines, perhaps gzipped, or - for standard input"},
    {.names = "-o --output --output-file",
     FILE_OPTION(&flags.output),
     .help = "the adapter to write"},
    {.names = "--dry-run",
     OPT_SET(&flags.dry_run),
     .help = "show each example and what the loss falls on, and train nothing"},

    {.heading = "Data"},
    {.names = "--format",
     .value = "NAME",
     OPT_INDEX(&flags.reader.format, CHOICES("auto", "text", "jsonl")),
     .initial = "auto",
     .help = "auto goes by the file's name and first lines"},
    {.names = "-c --ctx-size",
     .value = "N",
     OPT_INT(&flags.context, 0, MAX_EXAMPLE_TOKENS),
     .help = "tokens in a window of plain text (default: 512), and the most in an example "
             "(default: 4096); neither default passes the model's context length"},
    {.names = "--overlong",
     .value = "MODE",
     OPT_INDEX(&flags.reader.overlong, CHOICES("refuse", "skip", "truncate", "split")),
     .initial = "refuse",
     .help = "what becomes of a longer example; split cuts it into windows"},
    {.names = "--val-split -val-split",
     .value = "X",
     OPT_FLOAT(&flags.val_split, 0, 0.99),
     .help = "the share of the examples to hold out (default: a tenth, but at most 100)"},
    {.names = "--val-file", FILE_OPTION(&flags.held_out), .help = "hold out this file instead"},
    {.names = "--no-shuffle",
     OPT_CLEAR(&flags.train.shuffles),
     .help = "keep the file's order in every epoch"},
    {.names = "--no-parse-special",
     OPT_CLEAR(&flags.reader.parses_special),
     .help = "take the spelling of a control token as text, as messages always do"},

    {.heading = "Chat"},
    {.names = "--chat",
     OPT_SET(&flags.reader.chats),
     .help = "take a prompt as a user's message and its completion as the answer; the rest of "
             "these flags imply it"},
    {.names = "--system -sys --system-prompt",
     .value = "TEXT",
     OPT_STRING(&flags.reader.system),
     .help = "the system message of conversations that have none"},
    {.names = "--chat-template",
     .value = "TEMPLATE",
     OPT_STRING(&flags.template),
     .help = "Jinja or a template's name, in the place of the model's; give it at inference too"},
    {.names = "--chat-template-file",
     FILE_OPTION(&flags.template_file),
     .help = "read it from a file"},
    {.names = "--chat-template-kwargs",
     .value = "JSON",
     OPT_STRING(&flags.template_variables),
     .help = "an object of more variables for the template"},
    {.names = "-rea --reasoning",
     .value = "MODE",
     OPT_INDEX(&flags.reasoning, CHOICES("auto", "on", "off")),
     .help = "whether the template asks the model to reason"},

    {.heading = "Adapter"},
    {.names = "--rank",
     .value = "N",
     OPT_INT(&flags.learner.rank, 1, MAX_LORA_RANK),
     .initial = "8",
     .help = "the rank of each pair of matrices"},
    {.names = "--alpha",
     .value = "X",
     OPT_FLOAT(&flags.learner.alpha, 1e-6, 1e6),
     .initial = "16",
     .help = "a pair's product is scaled by this over the rank"},
    {.names = "--targets",
     .value = "LIST",
     OPT_STRING(&flags.learner.targets),
     .help = "the matrices to adapt, as attn_q,attn_v or q_proj,v_proj (default: all of the "
             "layers')"},
    {.names = "--lora",
     .value = "FILE",
     OPT_STRING(&flags.learner.start),
     .complete = COMPLETE_GGUF,
     .help = "start from this adapter, a GGUF file or a PEFT folder, with its ranks and targets"},

    {.heading = "Training"},
    {.names = "--epochs -epochs",
     .value = "N",
     OPT_INT(&flags.epochs, 1, MAX_TRAIN_STEPS),
     .help = "how often to go through the data (default: 3, or as often as --steps takes)"},
    {.names = "--steps",
     .value = "N",
     OPT_INT(&flags.steps, 1, MAX_TRAIN_STEPS),
     .help = "how many steps to take, unless --epochs ends the run sooner"},
    {.names = "--batch",
     .value = "N",
     OPT_INT(&flags.batch, 1, 1 << 20),
     .help = "examples in a step (default: 4, or 1 window of plain text)"},
    {.names = "-b --batch-size",
     .value = "N",
     OPT_INT(&flags.batch_rows, 1, INT32_MAX),
     .help = "fill each step with whole examples up to this many tokens instead"},
    {.names = "--lr -lr --learning-rate",
     .value = "X",
     OPT_FLOAT(SCHEDULE(peak), 0, 1e38),
     .help = "the peak learning rate (default: 1 over the model's width, but at most 0.001; 100 "
             "times that for SGD)"},
    {.names = "--lr-min -lr-min --learning-rate-min",
     .value = "X",
     OPT_FLOAT(SCHEDULE(least), -1, 1e38),
     .initial = "0",
     .help = "the rate that it decays to"},
    {.names = "--schedule",
     .value = "NAME",
     OPT_INDEX(SCHEDULE(decay), CHOICES("cosine", "linear", "constant")),
     .initial = "cosine",
     .help = "how the rate decays"},
    {.names = "--warmup-steps",
     .value = "N",
     OPT_INT(SCHEDULE(n_warmup), 0, MAX_TRAIN_STEPS),
     .help = "steps in which it rises from 0 (default: a tenth of them, but at most 100)"},
    {.names = "--opt -opt --optimizer",
     .value = "NAME",
     OPT_INDEX(OPTIMIZER(kind), CHOICES("adamw", "sgd")),
     .initial = "adamw",
     .help = "the optimizer"},
    {.names = "-wd --weight-decay",
     .value = "X",
     OPT_FLOAT(OPTIMIZER(weight_decay), 0, 1e6),
     .initial = "0",
     .help = "weight decay"},
    {.names = "--clip --max-grad-norm",
     .value = "X",
     OPT_FLOAT(OPTIMIZER(max_norm), 0, 1e38),
     .initial = "1",
     .help = "scale a longer gradient down to this norm; 0 for never"},
    {.names = "--adam-beta1",
     .value = "X",
     OPT_FLOAT(OPTIMIZER(beta1), 0, 0.999999),
     .initial = "0.9",
     .help = "the decay of AdamW's mean gradient"},
    {.names = "--adam-beta2",
     .value = "X",
     OPT_FLOAT(OPTIMIZER(beta2), 0, 0.999999),
     .initial = "0.999",
     .help = "and of its mean square"},
    {.names = "--adam-epsilon",
     .value = "X",
     OPT_FLOAT(OPTIMIZER(epsilon), 1e-30, 1),
     .initial = "1e-8",
     .help = "what it adds to the root of that"},
    {.names = "--momentum",
     .value = "X",
     OPT_FLOAT(OPTIMIZER(momentum), 0, 0.999999),
     .initial = "0",
     .help = "SGD's momentum"},
    {.names = "-s --seed",
     .value = "N",
     OPT_INT(&flags.seed, -1, INT32_MAX),
     .initial = "0",
     .help = "decides the new adapter, the split and the order; -1 draws one"},

    {.heading = "Long runs"},
    {.names = "--eval-every",
     .value = "N",
     OPT_INT(&flags.train.eval_every, 1, MAX_TRAIN_STEPS),
     .help = "steps between held-out losses (default: a tenth of the run, or more if the held-out "
             "data is large)"},
    {.names = "--keep",
     .value = "WHICH",
     OPT_INDEX(&flags.keep, CHOICES("best", "last")),
     .initial = "best",
     .help = "write the adapter with the lowest held-out loss, or the last"},
    {.names = "--save-every",
     .value = "N",
     OPT_INT(&flags.save_every, 1, MAX_TRAIN_STEPS),
     .help = "steps between saves (default: once a minute, or less often if saving is slow)"},
    {.names = "--state",
     FILE_OPTION(&flags.state),
     .help = "where the run is saved until it ends (default: the output's name and .state)"},
    {.names = "--resume", OPT_SET(&flags.resume), .help = "go on from there"},
    {.names = "--restart", OPT_SET(&flags.restart), .help = "discard what is there"},
    {.names = "--plot", FILE_OPTION(&flags.plot), .help = "draw the losses as an SVG picture"},

    {.heading = "Engine", .group = cpu_options},
    {.group = batch_cpu_options},
    {.names = "-ub --ubatch-size",
     .value = "N",
     OPT_INT(&flags.pass_rows, 1, MAX_EXAMPLE_TOKENS),
     .initial = "512",
     .help = "pack examples into passes of up to this many tokens, or of the longest one's"},
    {.names = "--isa",
     .value = "NAME",
     OPT_STRING(&flags.learner.model.isa),
     .choices = isa_names,
     .help = "the instruction set, if not the best that the CPU has"},
    {.names = "--shape",
     .value = "NAME",
     OPT_STRING(&flags.shape),
     .choices = qn_shape_names,
     .help = "time a known shape, with random weights and tokens, in the place of -m and -f"},
    {.names = "--type",
     .value = "TYPE",
     OPT_STRING(&flags.type),
     .initial = "Q4_K_M",
     .help = "the preset for that shape"},
    {.group = override_options},
    {0},
};

static int check_conflicts(void) {
    static const char *const conflicts[][2] = {
        {"--resume", "--restart"},   {"--val-split", "--val-file"},
        {"--batch", "--batch-size"}, {"--chat-template", "--chat-template-file"},
        {"--shape", "--model"},      {"--shape", "--hf-repo"},
        {"--shape", "--file"},       {"--shape", "--val-file"},
        {"--shape", "--dry-run"},
    };
    for (size_t i = 0; i < COUNT(conflicts); i++)
        if (option_typed(conflicts[i][0]) && option_typed(conflicts[i][1]))
            return report_usage("%s and %s: give only one of them", conflicts[i][0],
                                conflicts[i][1]);
    int n_readers = 0;
    const char *const inputs[] = {flags.data, flags.held_out, flags.template_file};
    for (size_t i = 0; i < COUNT(inputs); i++) n_readers += inputs[i] && !strcmp(inputs[i], "-");
    return n_readers > 1 ? report_usage("-: standard input can hold only one file") : EXIT_OK;
}

static void warn_of_idle_flags(void) {
    const bool is_sgd = flags.train.optimizer.kind == OPTIMIZER_SGD;
    const struct {
        const char *name, *when;
        bool is_idle;
    } rows[] = {
        {"--adam-beta1", "with SGD", is_sgd},
        {"--adam-beta2", "with SGD", is_sgd},
        {"--adam-epsilon", "with SGD", is_sgd},
        {"--momentum", "with AdamW", !is_sgd},
        {"--lr-min", "with a constant rate", flags.train.schedule.decay == DECAY_NONE},
        {"--targets", "with --lora, which has its own", flags.learner.start},
    };
    for (size_t i = 0; i < COUNT(rows); i++)
        if (rows[i].is_idle && option_typed(rows[i].name))
            report_warning("%s: no effect %s", rows[i].name, rows[i].when);
}

int check_flags(void) {
    if (check_conflicts()) return EXIT_USAGE;
    if (!flags.shape && !flags.data) return report_usage("no data: give -f FILE");
    if (!flags.shape && !flags.output && !flags.dry_run)
        return report_usage("no output: give -o ADAPTER.gguf");
    if (!flags.shape && option_typed("--type")) return report_usage("--type: needs --shape");
    if (!qn_preset_named(flags.type))
        return report_usage("--type: '%s' is not a preset", flags.type);
    if (flags.context == 1) return report_usage("-c: an example takes at least 2 tokens");
    if (flags.state && names_stream(flags.state))
        return report_usage("--state: is read back, so it must be a named file");
    if (!flags.state && (!flags.output || names_stream(flags.output)) && !flags.dry_run &&
        (flags.resume || flags.restart || flags.save_every))
        return report_usage("--resume, --restart and --save-every: need a file as -o or --state");
    const int n_printers = cli.json + (flags.output && qn_is_stdout(flags.output)) +
                           (flags.plot && qn_is_stdout(flags.plot));
    if (n_printers > 1)
        return report_usage("standard output can hold only one of -o, --plot and --json");
    flags.reader.chats |= flags.reader.system || flags.template || flags.template_file ||
                          flags.template_variables || flags.reasoning != REASONING_AUTO;
    warn_of_idle_flags();
    return EXIT_OK;
}
