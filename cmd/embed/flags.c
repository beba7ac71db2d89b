/* The options of quern-embed. */
#include "flags.h"

EmbedFlags embed_flags = {.format = FORMAT_BY_NAME,
                          .pooling = POOLING_DECLARED,
                          .causal = -1,
                          .norm = NORM_NONE,
                          .pair_separator = "\t"};

static int32_t unused_batch;
static const char *const llama_formats[] = {"array", "json", "json+", "raw", NULL};

/* A `target` that is not NULL marks --no-normalize. A value comes from --embd-normalize. */
static QuernStatus set_normalizing(void *target, const char *value, QuernError *err) {
    int64_t norm = target ? NORM_NONE : NORM_EUCLIDEAN;
    if (value) TRY(parse_integer(value, NORM_NONE, INT32_MAX, &norm, err));
    embed_flags.params.normalizing = norm == NORM_EUCLIDEAN ? NORMALIZE_ON : NORMALIZE_OFF;
    embed_flags.norm = norm == NORM_EUCLIDEAN ? NORM_NONE : (int32_t)norm;
    return QUERN_OK;
}

static QuernStatus set_llama_format(void *target, const char *value, QuernError *err) {
    int32_t index = 0;
    if (*value) TRY(parse_choice(value, llama_formats, &index, err));
    *(LlamaFormat *)target = *value ? LLAMA_ARRAY + index : LLAMA_TEXT;
    return QUERN_OK;
}

/* llama.cpp's help spells the defaults "\n" and "\t", so people type them so. */
static QuernStatus set_separator(void *target, const char *value, QuernError *err) {
    if (!*value) return FAIL(err, QUERN_ERR_ARGUMENT, "the text is empty");
    if (!strcmp(value, "\\n")) value = "\n";
    if (!strcmp(value, "\\t")) value = "\t";
    const bool means_lines = target == &embed_flags.separator && !strcmp(value, "\n");
    *(const char **)target = means_lines ? NULL : value;
    return QUERN_OK;
}

const Option embed_options[] = {
    {.group = model_options},

    {.heading = "Input"},
    {.names = "-f --file -bf --binary-file",
     .value = "FILE",
     OPT_LIST(&embed_flags.files),
     .complete = COMPLETE_FILE,
     .help = "read lines from a file, as an operand does"},
    {.names = "-p --prompt",
     .value = "TEXT",
     OPT_STRING(&embed_flags.prompt),
     .help = "take the lines of this text"},
    {.names = "--query",
     .value = "TEXT",
     OPT_STRING(&embed_flags.query),
     .help = "score each line by how well it answers this"},
    {.names = "--embd-separator",
     .value = "TEXT",
     OPT_CALL(set_separator, &embed_flags.separator),
     .help = "what parts one text from the next, in the place of a line's end"},
    {.names = "--cls-separator",
     .value = "TEXT",
     OPT_CALL(set_separator, &embed_flags.pair_separator),
     .help = "with --pooling rank, what parts a query from its text (default: a tab)"},
    {.names = "--verbose-prompt",
     OPT_SET(&embed_flags.shows_tokens),
     .help = "list each text's tokens on standard error"},
    {.names = "--truncate",
     OPT_SET(&embed_flags.params.truncate),
     .help = "cut a line that has too many tokens, rather than fail"},
    {.names = "-c --ctx-size",
     .value = "N",
     OPT_INT(&embed_flags.params.context.length, 0, INT32_MAX),
     .help = "the most tokens in a line (default: what the model was tuned for)"},
    {.names = "-e --escape",
     OPT_SET(&embed_flags.escape),
     .help = "read \\n, \\t, \\\\ and the like as escapes, so that a text can have line feeds"},
    {.names = "--no-escape",
     OPT_CLEAR(&embed_flags.escape),
     .help = "backslashes are text (the default)"},
    {.names = "--no-parse-special",
     OPT_SET(&embed_flags.params.literal),
     .help = "the spelling of a control token, such as [SEP], is plain text"},
    {.names = "--parse-special",
     OPT_CLEAR(&embed_flags.params.literal),
     .help = "it is that token (the default)"},
    {.names = "--line-buffered",
     OPT_SET(&embed_flags.line_buffered),
     .help = "answer each line before reading the next; slower, and not for gzip"},
    {.names = "-o --output",
     .value = "FILE",
     OPT_STRING(&embed_flags.output),
     .complete = COMPLETE_FILE,
     .help = "write to a file; a name that ends in .npy chooses that format"},
    {.names = "--output-format",
     .value = "FORMAT",
     OPT_INDEX(&embed_flags.format, CHOICES("jsonl", "npy")),
     .help = "the format, whatever the name"},
    {.names = "--embd-output-format",
     .value = "FORMAT",
     OPT_CALL(set_llama_format, &embed_flags.llama_format),
     .choices = llama_formats,
     .help = "one of llama-embedding's formats; an empty name gives its plain text"},
    {.names = "--top",
     .value = "N",
     OPT_INT(&embed_flags.top, 1, INT32_MAX),
     .help = "write only so many scores, the highest first"},
    {.names = "--pooling",
     .value = "KIND",
     OPT_INDEX(&embed_flags.pooling, qn_pooling_names),
     .help = "how tokens become one vector, if not as the model declares"},
    {.names = "--dimensions",
     .value = "N",
     OPT_INT(&embed_flags.params.dimensions, 1, INT32_MAX),
     .help = "cut each vector to its first N values and normalize it, if the model allows"},
    {.names = "--normalize",
     OPT_CALL(set_normalizing, NULL),
     .help = "give vectors a length of 1, and put a reranker's scores through a sigmoid"},
    {.names = "--no-normalize",
     OPT_CALL(set_normalizing, &embed_flags),
     .help = "do neither, whatever the model declares"},
    {.names = "--embd-normalize",
     .value = "NORM",
     OPT_CALL(set_normalizing, NULL),
     .help = "2 and -1 are those two; 0 scales vectors to the range of int16, and any other is the "
             "p of a p-norm"},
    {.names = "--attention",
     .value = "KIND",
     OPT_INDEX(&embed_flags.causal, CHOICES("non-causal", "causal")),
     .help = "make sure that the model is an encoder, or a decoder"},

    {.heading = "Engine"},
    {.names = "-ctk --cache-type-k",
     .value = "TYPE",
     OPT_STRING(&embed_flags.params.context.key_type),
     .choices = cache_type_names,
     .initial = "f32",
     .help = "the type of attention's keys"},
    {.names = "-ctv --cache-type-v",
     .value = "TYPE",
     OPT_STRING(&embed_flags.params.context.value_type),
     .choices = cache_type_names,
     .initial = "f32",
     .help = "the type of attention's values"},
    {.names = "-b --batch-size",
     .value = "N",
     OPT_INT(&unused_batch, 1, INT32_MAX),
     .help = "no effect: a batch is one pass, which -ub sets"},
    {.group = engine_options},
    {0},
};
