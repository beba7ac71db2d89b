/* Parsing the command line with getopt_long, and running a tool. */
#include <assert.h>
#include <fcntl.h>
#include <getopt.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

#include "cli/llama.h"
#include "cli/log.h"
#include "format/json.h"

/* What getopt_long returns for an operand, and for the long name of row 0. */
enum { GOT_OPERAND = 1, GOT_ROW = 256 };

static Table table;

static int show_help(const char *value) {
    (void)value;
    print_help(&table);
    return EXIT_OK;
}

static int show_man(const char *value) {
    (void)value;
    print_man(&table);
    return EXIT_OK;
}

static int show_version(const char *value) {
    (void)value;
    printf("quern-%s %s\n", cli.name, quern_version());
    return EXIT_OK;
}

static int show_completion(const char *shell) {
    if (!strcmp(shell, "bash"))
        print_bash(&table);
    else if (!strcmp(shell, "zsh"))
        print_zsh(&table);
    else
        print_fish(&table);
    return EXIT_OK;
}

static int show_bash(const char *value) {
    (void)value;
    return show_completion("bash");
}

/* llama.cpp's levels of messages. */
enum { LEVEL_ERRORS = 1, LEVEL_USUAL = 3 };

static bool verbose, quiet;
static int32_t level = LEVEL_USUAL;
static const char *log_path;
static StringList named_files; /* which the log must be none of */

static const Option general_options[] = {
    {.heading = "General"},
    {.names = "--json", OPT_SET(&cli.json), .help = "write the result as JSON"},
    {.names = "-v --verbose --log-verbose",
     OPT_SET(&verbose),
     .help = "say more on standard error"},
    {.names = "-q --quiet", OPT_SET(&quiet), .help = "say nothing there but errors"},
    {.names = "-lv --verbosity --log-verbosity",
     .value = "N",
     OPT_INT(&level, INT32_MIN, INT32_MAX),
     .help = "llama.cpp's levels: up to 1 is -q, and from 4 it is -v"},
    {.names = "--log-file",
     .value = "FILE",
     OPT_STRING(&log_path),
     .complete = COMPLETE_FILE,
     .help = "also write the messages to this file, as a terminal would get them"},
    {.names = "-h --help --usage", OPT_ACTION(show_help), .help = "print the help"},
    {.names = "--man", OPT_ACTION(show_man), .help = "print the manual page, as roff"},
    {.names = "--version", OPT_ACTION(show_version), .help = "print the version"},
    {.names = "--completion",
     .value = "SHELL",
     OPT_ACTION(show_completion),
     .choices = CHOICES("bash", "zsh", "fish"),
     .help = "print the completion script for a shell"},
    {.names = "--completion-bash", OPT_ACTION(show_bash), .help = "--completion bash"},
    {0},
};

bool option_given(const char *name) {
    const Row *row = table_find(&table, name, strlen(name));
    return row && row->given;
}

bool option_typed(const char *name) {
    const Row *row = table_find(&table, name, strlen(name));
    return row && row->typed;
}

QuernStatus option_default(const char *name, const char *value, QuernError *err) {
    const Row *row = table_find(&table, name, strlen(name));
    assert(row);
    return row->given ? QUERN_OK : store_option(row, value, err);
}

static QuernStatus append(StringList *list, const char *value, QuernError *err) {
    const char **items = realloc(list->items, (list->count + 1) * sizeof(*items));
    if (!items) return FAIL_MEMORY(err);
    items[list->count++] = value;
    list->items = items;
    return QUERN_OK;
}

/* Presets are written Q8_0 and types q8_0, and nobody should have to remember which is which. */
const char *as_listed(const char *value, const char *const *choices) {
    for (; *choices; choices++)
        if (!strcasecmp(value, *choices)) return *choices;
    return value;
}

QuernStatus store_option(const Row *row, const char *value, QuernError *err) {
    const Option *o = row->option;
    if (o->complete && o->to.string != &log_path) TRY(append(&named_files, value, err));
    if (o->kind == KIND_LIST) return append(o->to.list, value, err);
    if (o->kind == KIND_CALL) return o->call(o->to.any, value, err);

    int32_t index = 0;
    int64_t integer;
    double real;
    if (o->choices) {
        value = as_listed(value, o->choices);
        TRY(parse_choice(value, o->choices, &index, err));
    }
    switch (o->kind) {
    case KIND_SET: *o->to.flag = true; break;
    case KIND_CLEAR: *o->to.flag = false; break;
    case KIND_INDEX: *o->to.integer = index; break;
    case KIND_INT:
        TRY(parse_integer(value, (int64_t)o->min, (int64_t)o->max, &integer, err));
        *o->to.integer = (int32_t)integer;
        break;
    case KIND_FLOAT:
        TRY(parse_real(value, o->min, o->max, &real, err));
        *o->to.real = (float)real;
        break;
    case KIND_STRING:
        if (row->given && !o->choices && strcmp(*o->to.string, value) != 0)
            return FAIL(err, QUERN_ERR_ARGUMENT, "given twice, with different values");
        *o->to.string = value;
        break;
    default: break;
    }
    return QUERN_OK;
}

static QuernStatus store_defaults(QuernError *err) {
    for (const Row *row = table.rows; row < table.rows + table.n_rows; row++) {
        const Option *o = row->option;
        if (o->initial && o->kind != KIND_LIST && o->kind != KIND_CALL)
            TRY(store_option(row, o->initial, err));
    }
    return QUERN_OK;
}

typedef struct Parser {
    char shorts[256];
    struct option longs[MAX_NAMES + 1];
    char typed[sizeof(Name)];         /* the flag at hand, as the user spelled it */
    char rewritten[sizeof(Name) + 1]; /* the long name that stands in for it */
    char **operands;
    int n_operands;
    const Option *action;
    const char *action_value;
    Unmet unmet;
} Parser;

static void describe_to_getopt(Parser *p) {
    /* "-" keeps the arguments in order, whatever POSIXLY_CORRECT says; ":" leaves errors to us. */
    char *shorts = stpcpy(p->shorts, "-:");
    struct option *longs = p->longs;
    for (int r = 0; r < table.n_rows; r++) {
        const Row *row = &table.rows[r];
        const bool has_value = row->option->value;
        for (int i = 0; i < row->n_names; i++) {
            const char *name = row->names[i];
            if (name[1] == '-') {
                *longs++ = (struct option){name + 2, has_value, NULL, GOT_ROW + r};
            } else if (!name[2]) {
                *shorts++ = name[1];
                if (has_value) *shorts++ = ':';
            }
        }
    }
}

static bool lacks_a_dash(const char *text, size_t length) {
    Name name;
    snprintf(name, sizeof(name), "-%.*s", (int)MIN(length, sizeof(name) - 2), text);
    return table_find(&table, name, strlen(name));
}

/* Whether a word that getopt reads as letters may be meant as one flag. It would take -md for the
 * model "d", and -output for the file "utput". */
static bool is_meant_whole(const char *name) {
    return name[1] == '-' || lacks_a_dash(name, strlen(name)) || llama_find(NULL, text_of(name));
}

/* Whether a word is a switch's value, or a list that starts with one. It may be NULL. */
static bool is_switch_value(const char *word) {
    return word && has_word("0 1 -1 on off auto true false enabled disabled", ' ',
                            (Text){word, strcspn(word, ",")});
}

/* A flag's word in parts. llama.cpp reads the underscores of a long name as dashes. */
typedef struct Word {
    Name name;
    const char *attached; /* after =, or NULL */
} Word;

static Word split_word(const char *text) {
    const size_t length = strcspn(text, "=");
    Word word = {.attached = text[length] ? text + length + 1 : NULL};
    snprintf(word.name, sizeof(word.name), "%.*s", (int)MIN(length, sizeof(Name)), text);
    for (char *c = word.name; *c && text[1] == '-'; c++)
        if (*c == '_') *c = '-';
    return word;
}

/* Takes a flag that the tool lacks, with its values, where getopt_long would have. */
static QuernStatus take_llama_flag(Parser *p, const LlamaFlag *flag, const Word *word, char **argv,
                                   QuernError *err) {
    const char *value = word->attached;
    if (value && !flag->n_values) return FAIL(err, QUERN_ERR_ARGUMENT, "takes no value");
    optind++;
    if (flag->n_values == OPTIONAL_SWITCH && !value)
        value = is_switch_value(argv[optind]) ? argv[optind++] : "1";
    for (int i = value != NULL; i < flag->n_values; i++) {
        if (!argv[optind]) return FAIL(err, QUERN_ERR_ARGUMENT, "needs a value");
        value = argv[optind++];
    }
    p->unmet.typed[flag - llama_flags] = true;
    note_flag(&p->unmet, table.tool, flag, p->typed, value);
    return QUERN_OK;
}

/* Sees each word just before getopt_long does, and so never an option's value. It turns any other
 * spelling into a long name, and rules out abbreviations, which a new flag could make ambiguous. */
static QuernStatus preview(Parser *p, Word *word, char **argv, QuernError *err) {
    const Row *row = table_find(&table, word->name, strlen(word->name));
    if (strlen(word->name) <= 2 || (!row && !is_meant_whole(word->name))) {
        p->typed[0] = '\0';
        word->attached = NULL;
        return QUERN_OK;
    }
    if (!row) {
        qn_error_set(err, QUERN_ERR_ARGUMENT, "unknown option");
        if (lacks_a_dash(word->name, strlen(word->name)))
            qn_error_hint(err, "did you mean -%s?", p->typed);
        return QUERN_ERR_ARGUMENT;
    }
    if (word->attached && !row->option->value)
        return FAIL(err, QUERN_ERR_ARGUMENT, "takes no value");
    if (!word->attached && !is_switch_value(argv[optind + 1])) word->attached = row->option->bare;

    int i = 0;
    while (i + 1 < row->n_names && row->names[i][1] != '-') i++;
    strcpy(stpcpy(p->rewritten, row->names[i]), word->attached ? "=" : ""); // NOLINT: it fits
    argv[optind] = p->rewritten;
    return QUERN_OK;
}

static QuernStatus take_option(Parser *p, int got, const char *value, QuernError *err) {
    if (!p->typed[0]) sprintf(p->typed, "-%c", got == '?' || got == ':' ? optopt : got);
    if (got == ':') return FAIL(err, QUERN_ERR_ARGUMENT, "needs a value");
    Row *row = got >= GOT_ROW ? &table.rows[got - GOT_ROW] : table_find(&table, p->typed, 2);
    if (!row || got == '?') return FAIL(err, QUERN_ERR_ARGUMENT, "unknown option");
    row->typed = true;
    const LlamaFlag *flag = llama_find(table.tool, text_of(row->names[0]));
    if (flag && !note_value(&p->unmet, row, flag, p->typed, value)) return QUERN_OK;
    TRY(store_option(row, value, err));
    row->given = true;
    if (row->option->kind == KIND_ACTION && !p->action) {
        p->action = row->option;
        p->action_value = value;
    }
    return QUERN_OK;
}

/* Takes one operand, one flag with its values, or one letter of a cluster. */
static QuernStatus take_word(Parser *p, int argc, char **argv, QuernError *err) {
    const int at = optind;
    char *text = argv[at];
    Word word = *text == '-' ? split_word(text) : (Word){0};
    snprintf(p->typed, sizeof(p->typed), "%.*s", (int)strlen(word.name), text);
    const LlamaFlag *flag = llama_find(table.tool, text_of(word.name));
    if (flag && !table_find(&table, word.name, strlen(word.name)))
        return take_llama_flag(p, flag, &word, argv, err);

    TRY(preview(p, &word, argv, err));
    const int got = getopt_long(argc, argv, p->shorts, p->longs, NULL);
    argv[at] = text;
    if (got == GOT_OPERAND) {
        p->operands[p->n_operands++] = optarg;
        return QUERN_OK;
    }
    const QuernStatus status = take_option(p, got, word.attached ? word.attached : optarg, err);
    /* More likely a flag that we do not know than a cluster of letters. */
    if (got == '?') snprintf(p->typed, sizeof(p->typed), "%s", text);
    return status;
}

static QuernStatus parse(Parser *p, int argc, char **argv, QuernError *err) {
    describe_to_getopt(p);
    while (optind < argc && strcmp(argv[optind], "--") != 0) {
        const QuernStatus status = take_word(p, argc, argv, err);
        if (!status) continue;
        qn_error_prefix(err, p->typed);
        return status;
    }
    for (int i = optind + 1; i < argc; i++) p->operands[p->n_operands++] = argv[i];
    for (int i = 0; i < p->n_operands; i++) TRY(append(&named_files, p->operands[i], err));
    return QUERN_OK;
}

/* Returns the exit status. */
static int read_settings(Parser *p, int argc, char **argv) {
    QuernError err = {0};
    if (parse(p, argc, argv, &err) || (!p->action && read_environment(&table, &p->unmet, &err)))
        return report_usage_error(&err);
    cli.verbosity = verbose || level > LEVEL_USUAL;
    if (quiet || (!verbose && level <= LEVEL_ERRORS)) cli.verbosity = -1;
    if (log_path && !p->action && open_log(log_path, &named_files, &err)) return report_error(&err);
    return report_unmet(&p->unmet);
}

static int check_and_run(const Tool *tool, int n_operands, char **operands) {
    QuernError err;
    int32_t command;
    if (tool->commands && n_operands && parse_choice(operands[0], tool->commands, &command, &err))
        return report_usage("command: %s", err.message);
    if (n_operands > tool->max_operands)
        return report_usage("%s: unexpected operand; expected %.*s", operands[tool->max_operands],
                            (int)strcspn(tool->usage, "\n"), tool->usage);
    if (n_operands < tool->min_operands)
        return report_usage("missing operand: expected %.*s", (int)strcspn(tool->usage, "\n"),
                            tool->usage);
    return tool->run(n_operands, operands);
}

static int parse_and_run(const Tool *tool, int argc, char **argv) {
    static Parser parser;
    QuernError err = {0};
    if (!table_add(&table, tool->options) || !table_add(&table, general_options))
        return report_failure("option table: too large");
    if (store_defaults(&err)) return report_error(&err);
    parser.operands = calloc(argc + 1, sizeof(*parser.operands));
    if (!parser.operands) return report_failure("out of memory");

    int status = read_settings(&parser, argc, argv);
    if (!status)
        status = parser.action ? parser.action->action(parser.action_value)
                               : check_and_run(tool, parser.n_operands, parser.operands);
    free(parser.operands);
    free(named_files.items);
    return status;
}

/* If a standard stream is closed, the next file opened would take its place. Fill the gap with one
 * on which reads or writes fail. */
static void reserve_standard_streams(void) {
    for (int fd = STDIN_FILENO; fd <= STDERR_FILENO; fd++)
        if (fcntl(fd, F_GETFD) < 0) open("/dev/null", fd == STDIN_FILENO ? O_WRONLY : O_RDONLY);
}

int tool_main(const Tool *tool, int argc, char **argv) {
    cli.name = tool->name;
    table.tool = tool;
    table.next_heading = "Options";
    reserve_standard_streams();
    static char line[BUFSIZ]; /* so that "out of memory" needs none */
    setvbuf(stderr, line, _IOLBF, sizeof(line));
    qn_json_guard_memory();
    report_lost_pages();
    signal(SIGXFSZ, SIG_IGN); /* a size limit is then an error that can be named */

    const int status = finish_output(parse_and_run(tool, argc, argv));
    for (const Row *row = table.rows; row < table.rows + table.n_rows; row++) {
        if (row->option->kind != KIND_LIST) continue;
        free(row->option->to.list->items);
        *row->option->to.list = (StringList){0};
    }
    return status;
}
