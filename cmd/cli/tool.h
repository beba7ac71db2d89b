/* A tool is a table of options, some prose and a function. Parsing, --help, the man page and the
 * shell completions all come from that one description:
 *
 *     static const Option options[] = {
 *         {.group = model_options},
 *         {.names = "-n --count", .value = "N", OPT_INT(&count, 1, 100), .initial = "5",
 *          .help = "how many"},
 *         {0},
 *     };
 *     static const Tool tool = {.name = "example", ..., .options = options, .run = run};
 *     int main(int argc, char **argv) { return tool_main(&tool, argc, argv); }
 *
 * Every tool also gets -h, --version, --completion, --man, -v, -q, --log-file and --json (see
 * report.h). llama_flags.c says what becomes of the flags of llama.cpp that its table lacks.
 */
#pragma once

#include "cli/report.h"

typedef struct StringList {
    const char **items; /* in the order given; tool_main() frees the array */
    size_t count;
} StringList;

/* Takes an option's value, or NULL if it has none. Failure is a usage error: put only the "why" in
 * the message, and the parser adds the flag. */
typedef QuernStatus OptionCall(void *target, const char *value, QuernError *err);

typedef enum OptionKind {
    KIND_NONE,
    KIND_SET,
    KIND_CLEAR,
    KIND_INT,
    KIND_FLOAT,
    KIND_STRING,
    KIND_INDEX,
    KIND_LIST,
    KIND_CALL,
    KIND_ACTION,
    KIND_ACCEPTED,
} OptionKind;

/* What an option does. Each of these goes inside a row. */
#define OPT_SET(p) .kind = KIND_SET, .to.flag = (p)
#define OPT_CLEAR(p) .kind = KIND_CLEAR, .to.flag = (p)
#define OPT_INT(p, low, high) .kind = KIND_INT, .to.integer = (p), .min = (low), .max = (high)
#define OPT_FLOAT(p, low, high) .kind = KIND_FLOAT, .to.real = (p), .min = (low), .max = (high)
/* Unless it has choices, a second, different value is a usage error: the first would be ignored. */
#define OPT_STRING(p) .kind = KIND_STRING, .to.string = (p)
/* Stores the value's place among the choices. */
#define OPT_INDEX(p, names) .kind = KIND_INDEX, .to.integer = (p), .choices = (names)
/* Collects each occurrence, whole. */
#define OPT_LIST(p) .kind = KIND_LIST, .to.list = (p)
#define OPT_CALL(function, p) .kind = KIND_CALL, .call = (function), .to.any = (p)
/* Runs in the place of the tool, as --help does, and returns the exit status. */
#define OPT_ACTION(function) .kind = KIND_ACTION, .action = (function)
/* A switch that asks for what the tool always does. */
#define OPT_ACCEPTED .kind = KIND_ACCEPTED

typedef enum Completion {
    COMPLETE_NOTHING,
    COMPLETE_FILE,
    COMPLETE_FOLDER,
    COMPLETE_GGUF, /* *.gguf and folders */
} Completion;

/* A table ends with {0}. Where two rows have a name in common, the earlier one gets it. */
typedef struct Option {
    const char *names;   /* "-ub --ubatch-size"; at least one is long */
    const char *value;   /* what the help calls the value; NULL if there is none */
    const char *initial; /* the default, shown and parsed; lists and calls apply their own */
    /* For a switch whose value may be left out: what counts if the next word is not on, off, auto
     * or the like. Its `value` has brackets. */
    const char *bare;
    const char *help; /* a phrase, with no capital or full stop */
    /* Ends with NULL. Shown, completed and, except for lists and calls, enforced. */
    const char *const *choices;
    Completion complete;

    OptionKind kind;
    union {
        bool *flag;
        int32_t *integer;
        float *real;
        const char **string;
        StringList *list;
        void *any;
    } to;
    double min, max;
    OptionCall *call;
    int (*action)(const char *value);

    /* A row without names starts a section, includes another table, or both. */
    const char *heading;
    const struct Option *group;
} Option;

#define CHOICES(...) ((const char *const[]){__VA_ARGS__, NULL})

typedef struct Example {
    const char *purpose; /* a sentence */
    const char *command;
} Example;

/* In prose, "\n\n" parts paragraphs. One that starts with a space is shown as it is. */
typedef struct Section {
    const char *title; /* "Output" */
    const char *prose;
} Section;

enum { ANY_NUMBER = INT32_MAX };

typedef struct Tool {
    const char *name;    /* "quantize" */
    const char *summary; /* "make a smaller model file" */
    const char *usage;   /* "[options] IN [OUT] TYPE"; a line for each form */
    const char *description;
    const Section *sections; /* more prose, for the man page alone; may be NULL; ends with {0} */
    const Example *examples; /* ends with {0} */
    const Option *options;

    int min_operands, max_operands;
    Completion operand_files;
    const char *const *operand_words; /* completed beside the files; ends with NULL */
    const char *const *commands;      /* if set, the first operand must be one; ends with NULL */

    /* Returns the exit status. */
    int (*run)(int n_operands, char **operands);
} Tool;

/* Parses the command line, runs the tool, and makes sure that its output was written. */
int tool_main(const Tool *tool, int argc, char **argv);

/* Whether the command line or a variable gave this option, under any of its names; and whether the
 * command line did. */
bool option_given(const char *name);
bool option_typed(const char *name);

/* Gives a number's option, which the tool must have, another default. */
QuernStatus option_default(const char *name, const char *value, QuernError *err);

/* Strict readers of values, for operands and callbacks. Their messages hold only the "why". */
QuernStatus parse_integer(const char *text, int64_t min, int64_t max, int64_t *value,
                          QuernError *err);
QuernStatus parse_real(const char *text, double min, double max, double *value, QuernError *err);
QuernStatus parse_choice(const char *text, const char *const *choices, int32_t *index,
                         QuernError *err);

/* Fills a size_t. K, M, G and T are powers of 1000, with or without B, and KiB and so on of 1024.
 */
OptionCall parse_size;

/* Takes "1,2,3", and "[1, 2, 3]" as quern-tokenize prints it. Free *ids even on failure. */
QuernStatus parse_ids(const char *text, int32_t **ids, size_t *count, QuernError *err);
