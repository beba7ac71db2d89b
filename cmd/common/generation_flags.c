#include "common/generation.h"
#include "common/vision.h"

GenerationFlags generation_flags;

#define FLAG(field) (&generation_flags.field)

static const Option prompt_options[] = {
    {.names = "-p --prompt", .value = "TEXT", OPT_STRING(FLAG(prompt)), .help = "the prompt"},
    {.names = "-f --file",
     .value = "FILE",
     OPT_STRING(FLAG(prompt_file)),
     .complete = COMPLETE_FILE,
     .help = "read the prompt from a file, plain or gzipped (default: standard input); "
             "it follows the text of -p"},
    {.names = "-bf --binary-file",
     .value = "FILE",
     OPT_STRING(FLAG(prompt_file)),
     .complete = COMPLETE_FILE,
     .help = "the same, but never unzipped"},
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

static const Option output_options[] = {
    {.names = "--display-prompt",
     OPT_SET(FLAG(display_prompt)),
     .help = "write the prompt before its continuation"},
    {.names = "--no-display-prompt",
     OPT_CLEAR(FLAG(display_prompt)),
     .help = "write the continuation alone (the default)"},
    {.names = "--verbose-prompt",
     OPT_SET(FLAG(verbose_prompt)),
     .help = "list the prompt's tokens on standard error"},
    {.names = "-sp --special",
     OPT_SET(FLAG(special)),
     .help = "write control tokens too, except in a conversation"},
    {.names = "--perf --show-timings",
     OPT_SET(FLAG(timings)),
     .help = "give the speeds on standard error even if it is no terminal"},
    {.names = "--no-perf --no-show-timings",
     OPT_CLEAR(FLAG(timings)),
     .help = "never give them there"},
    {0},
};

const Option shift_options[] = {
    {.names = "--context-shift",
     OPT_SET(FLAG(shift)),
     .help = "when the context fills, drop half of what follows the kept tokens and go on"},
    {.names = "--no-context-shift",
     OPT_CLEAR(FLAG(shift)),
     .help = "a full context ends the text (the default)"},
    {.names = "--keep",
     .value = "N",
     OPT_INT(FLAG(keep), -1, INT32_MAX),
     .initial = "0",
     .help = "the prompt's first tokens that a shift keeps, beside BOS; -1 keeps all of them"},
    {0},
};

static const Option cache_options[] = {
    {.names = "--prompt-cache",
     .value = "FILE",
     OPT_STRING(FLAG(cache_file)),
     .complete = COMPLETE_FILE,
     .help = "reuse the start of the prompt from this file, and save the prompt there"},
    {.names = "--prompt-cache-all",
     OPT_SET(FLAG(cache_all)),
     .help = "save the new tokens there too"},
    {.names = "--prompt-cache-ro", OPT_SET(FLAG(cache_read_only)), .help = "never write that file"},
    {0},
};

static const Option picture_options[] = {
    {.names = "--image",
     .value = "FILE",
     OPT_LIST(FLAG(images)),
     .complete = COMPLETE_FILE,
     .help = "a JPEG, PNG or WebP picture to come before the text; may be repeated, and implies "
             "--chat unless -no-cnv is given"},
    {.group = vision_options},
    {0},
};

const Option constraint_options[] = {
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

const Option generation_options[] = {
    {.group = model_options},
    {.group = prompt_options},
    {.group = output_options},
    {.heading = "Context", .group = shift_options},
    {.group = cache_options},
    {.heading = "Chat", .group = chat_options},
    {.heading = "Pictures", .group = picture_options},
    {.heading = "Constraints", .group = constraint_options},
    {.heading = "Sampling", .group = sampling_options},
    {.group = engine_options},
    {0},
};
