#include "common/generation.h"

GenerationFlags generation_flags;

static QuernStatus set_seed(void *target, const char *value, QuernError *err) {
    int64_t seed;
    TRY(parse_integer(value, -1, INT64_MAX, &seed, err));
    *(uint64_t *)target = seed;
    return QUERN_OK;
}

#define FLAG(field) (&generation_flags.field)

static const Option prompt_options[] = {
    {.names = "-p --prompt", .value = "TEXT", OPT_STRING(FLAG(prompt)), .help = "the prompt"},
    {.names = "-f --file",
     .value = "FILE",
     OPT_STRING(FLAG(prompt_file)),
     .complete = COMPLETE_FILE,
     .help = "read the prompt from a file, plain or gzipped (default: standard input)"},
    {.names = "--prompt-ids",
     .value = "IDS",
     OPT_STRING(FLAG(prompt_ids)),
     .help = "the prompt as token ids, such as 1,2,3; nothing is added to them"},
    {.names = "-e --escape",
     OPT_SET(FLAG(escape)),
     .help = "read \\n, \\r, \\t, \\', \\\", \\\\ and \\xHH in the prompt, the system message "
             "and the stop strings"},
    {.names = "--no-escape", OPT_CLEAR(FLAG(escape)), .help = "backslashes are text (the default)"},
    {.names = "-n --predict --n-predict",
     .value = "N",
     OPT_INT(FLAG(predict), -2, INT32_MAX),
     .initial = "-1",
     .help = "the most tokens to generate; -1 sets no limit, and -2 also takes a full context as a "
             "normal end"},
    {.names = "--stop -r --reverse-prompt",
     .value = "TEXT",
     OPT_LIST(FLAG(stops)),
     .help = "stop just before this text; may be repeated"},
    {.names = "--ignore-eos",
     OPT_SET(FLAG(ignore_eos)),
     .help = "never pick a token that ends the text"},
    {.names = "--logits",
     .value = "FILE",
     OPT_STRING(FLAG(logits_file)),
     .complete = COMPLETE_FILE,
     .help = "write the float32 logits of every prompt position as a NumPy .npy file"},
    {0},
};

static const Option chat_options[] = {
    {.names = "--chat -cnv --conversation",
     OPT_SET(FLAG(chat)),
     .help = "answer the prompt as a user's message, through the model's chat template; on a "
             "terminal with no prompt, hold a conversation"},
    {.names = "-no-cnv --no-conversation",
     OPT_SET(FLAG(no_chat)),
     .help = "apply no template (the default)"},
    {.names = "-st --single-turn",
     OPT_SET(FLAG(single_turn)),
     .help = "end a conversation after one answer"},
    {.names = "--system -sys --system-prompt",
     .value = "TEXT",
     OPT_STRING(FLAG(system)),
     .help = "the system message; this and the next four imply --chat"},
    {.names = "--system-file -sysf --system-prompt-file",
     .value = "FILE",
     OPT_STRING(FLAG(system_file)),
     .complete = COMPLETE_FILE,
     .help = "read it from a file"},
    {.names = "--chat-template",
     .value = "JINJA",
     OPT_STRING(FLAG(template)),
     .help = "a template to use in the place of the model's, or chatml"},
    {.names = "--chat-template-file",
     .value = "FILE",
     OPT_STRING(FLAG(template_file)),
     .complete = COMPLETE_FILE,
     .help = "read it from a file"},
    {.names = "--chat-template-kwargs",
     .value = "JSON",
     OPT_STRING(FLAG(template_variables)),
     .help = "an object of more variables for the template, such as enable_thinking"},
    {.names = "--jinja", OPT_ACCEPTED, .help = "no effect: templates are always run as Jinja"},
    {0},
};

static const Option constraint_options[] = {
    {.names = "--grammar",
     .value = "GBNF",
     OPT_STRING(FLAG(grammar)),
     .help = "write only what this grammar allows"},
    {.names = "--grammar-file",
     .value = "FILE",
     OPT_STRING(FLAG(grammar_file)),
     .complete = COMPLETE_FILE,
     .help = "read the grammar from a file"},
    {.names = "-j --json-schema",
     .value = "SCHEMA",
     OPT_STRING(FLAG(schema)),
     .help = "write only JSON that satisfies this schema; {} allows any value"},
    {.names = "-jf --json-schema-file",
     .value = "FILE",
     OPT_STRING(FLAG(schema_file)),
     .complete = COMPLETE_FILE,
     .help = "read the schema from a file"},
    {0},
};

const Option sampling_options[] = {
    {.names = "-s --seed",
     .value = "N",
     OPT_CALL(set_seed, FLAG(sampling.seed)),
     .initial = "-1",
     .help = "the seed, or -1 for a random one"},
    {.names = "--temp --temperature",
     .value = "X",
     OPT_FLOAT(FLAG(sampling.temperature), 0, 1e6),
     .initial = "0.8",
     .help = "the temperature; 0 always picks the likeliest token"},
    {.names = "--top-k",
     .value = "N",
     OPT_INT(FLAG(sampling.top_k), 0, INT32_MAX),
     .initial = "40",
     .help = "keep the N likeliest tokens; 0 keeps all"},
    {.names = "--top-p",
     .value = "X",
     OPT_FLOAT(FLAG(sampling.top_p), 0, 1),
     .initial = "0.95",
     .help = "keep the fewest tokens whose probabilities reach X; 1 keeps all"},
    {.names = "--min-p",
     .value = "X",
     OPT_FLOAT(FLAG(sampling.min_p), 0, 1),
     .initial = "0.05",
     .help = "keep tokens at least X times as likely as the best; 0 keeps all"},
    {.names = "--repeat-penalty",
     .value = "X",
     OPT_FLOAT(FLAG(sampling.repeat_penalty), 1e-6, 1e6),
     .initial = "1",
     .help = "divide the logits of recent tokens by X, or multiply negative ones"},
    {.names = "--repeat-last-n",
     .value = "N",
     OPT_INT(FLAG(sampling.repeat_window), -1, INT32_MAX),
     .initial = "64",
     .help = "how many tokens count as recent; -1 means all"},
    {0},
};

static const Option llama_generation_options[] = {
    {.names = "--simple-io", OPT_ACCEPTED, .help = "no effect: input and output are always plain"},
    {.names = "--no-display-prompt --no-warmup --no-context-shift --no-perf",
     OPT_ACCEPTED,
     .help = "no effect: none of these is ever done"},
    {.names = "-i --interactive -if --interactive-first -mli --multiline-input --in-prefix "
              "--in-suffix --no-jinja",
     OPT_REFUSED,
     .help = "--chat holds a conversation, through a Jinja template"},
    {.names =
         "--display-prompt --verbose-prompt -sp --special -co --color -ptc --print-token-count",
     OPT_REFUSED,
     .help = "the output is the continuation alone; --json has the ids"},
    {.names = "-bf --binary-file", OPT_REFUSED, .help = "-f reads every byte as it is"},
    {.names = "--samplers --sampling-seq --typical --typical-p --top-nsigma --xtc-probability "
              "--presence-penalty --frequency-penalty --dry-multiplier --dynatemp-range --mirostat "
              "-l --logit-bias",
     OPT_REFUSED,
     .help = "the samplers are the repeat penalty, top-k, top-p, min-p and temperature"},
    {.names = "--context-shift --keep --prompt-cache -np --parallel",
     OPT_REFUSED,
     .help = "a run has one sequence, which is never shifted or saved"},
    {0},
};

const Option generation_options[] = {
    {.group = model_options},
    {.group = prompt_options},
    {.heading = "Chat", .group = chat_options},
    {.heading = "Constraints", .group = constraint_options},
    {.heading = "Sampling", .group = sampling_options},
    {.group = engine_options},
    {.group = llama_generation_options},
    {0},
};
