/* Parsing the command line with getopt_long, and running a tool. */
#include <assert.h>
#include <fcntl.h>
#include <getopt.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

#include "cli/table.h"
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

static bool verbose, quiet;

static const Option general_options[] = {
    {.heading = "General"},
    {.names = "--json", OPT_SET(&cli.json), .help = "write the result as JSON"},
    {.names = "-v --verbose", OPT_SET(&verbose), .help = "say more on standard error"},
    {.names = "-q --quiet", OPT_SET(&quiet), .help = "say nothing there but errors"},
    {.names = "--log-disable", OPT_ACCEPTED, .help = "no effect: there is no log"},
    {.names = "-h --help", OPT_ACTION(show_help), .help = "print the help"},
    {.names = "--man", OPT_ACTION(show_man), .help = "print the manual page, as roff"},
    {.names = "--version", OPT_ACTION(show_version), .help = "print the version"},
    {.names = "--completion",
     .value = "SHELL",
     OPT_ACTION(show_completion),
     .choices = CHOICES("bash", "zsh", "fish"),
     .help = "print the completion script for a shell"},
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
    if (o->kind == KIND_LIST) return append(o->to.list, value, err);
    if (o->kind == KIND_CALL) return o->call(o->to.any, value, err);

    int32_t index = 0;
    int64_t integer;
    double real;
    if (o->choices) {
        value = as_listed(value, o->choices);
        const QuernStatus status = parse_choice(value, o->choices, &index, err);
        if (status && o->kind == KIND_ACCEPTED) qn_error_prefix(err, "not supported");
        TRY(status);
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

static QuernStatus refuse(const Row *row, QuernError *err) {
    return FAIL(err, QUERN_ERR_ARGUMENT, "not supported: %s", row->option->help);
}

static bool lacks_a_dash(const char *text, size_t length) {
    Name name;
    snprintf(name, sizeof(name), "-%.*s", (int)MIN(length, sizeof(name) - 2), text);
    return table_find(&table, name, strlen(name));
}

/* Whether a word that getopt reads as letters may be meant as one flag. It would take -md for the
 * model "d", and -output for the file "utput". */
static bool is_meant_whole(const char *text, size_t length) {
    static const char llama_flags[] =
        " -Cb -Cr -Crb -bf -bs -cb -cd -cl -cmoe -cnv -co -cram -ctk -ctkd -ctv -ctvd -dev -devd"
        " -dio -dr -dt -embd -fa -fit -fitc -fitt -hf -hfd -hff -hfr -hfrd -hft -if -jf -kvo -kvu"
        " -lcd -lcs -lm -lv -md -mg -mli -mm -mmp -mmu -mu -ncmoe -ndio -ngl -ngld -nkvo -no-cnv"
        " -nocb -nopo -np -npl -npp -nr -ns -ntg -oe -ofreq -ot -otd -pg -pps -ptc -rea -sm -sp"
        " -sps -st -sys -sysf -tb -tbd -td -tgs -to -ts -ub ";
    Name word;
    snprintf(word, sizeof(word), " %.*s ", (int)MIN(length, sizeof(word) - 3), text);
    return lacks_a_dash(text, length) || (!memchr(text, ' ', length) && strstr(llama_flags, word));
}

/* Sees each word just before getopt_long does, and so never an option's value. It turns a
 * multi-letter alias into its long name, and rules out abbreviations, which a new flag could make
 * ambiguous. */
static QuernStatus preview(Parser *p, char **word, const char **attached, QuernError *err) {
    const char *text = *word;
    const size_t length = strcspn(text, "=");
    if (text[0] != '-' || length <= 2) return QUERN_OK;
    const Row *row = table_find(&table, text, length);
    if (!row && text[1] != '-' && !is_meant_whole(text, length)) return QUERN_OK;

    snprintf(p->typed, sizeof(p->typed), "%.*s", (int)MIN(length, sizeof(Name)), text);
    if (!row) {
        qn_error_set(err, QUERN_ERR_ARGUMENT, "unknown option");
        if (lacks_a_dash(text, length)) qn_error_hint(err, "did you mean -%s?", p->typed);
        return QUERN_ERR_ARGUMENT;
    }
    if (row->option->kind == KIND_REFUSED) return refuse(row, err);
    if (text[length] && !row->option->value) return FAIL(err, QUERN_ERR_ARGUMENT, "takes no value");
    if (text[1] == '-') return QUERN_OK;

    int i = 0;
    while (i + 1 < row->n_names && row->names[i][1] != '-') i++;
    strcpy(stpcpy(p->rewritten, row->names[i]), text[length] ? "=" : ""); // NOLINT: it fits
    if (text[length]) *attached = text + length + 1;
    *word = p->rewritten;
    return QUERN_OK;
}

static QuernStatus take_option(Parser *p, int got, const char *value, QuernError *err) {
    if (!p->typed[0]) sprintf(p->typed, "-%c", got == '?' || got == ':' ? optopt : got);
    if (got == ':') return FAIL(err, QUERN_ERR_ARGUMENT, "needs a value");
    Row *row = got >= GOT_ROW ? &table.rows[got - GOT_ROW] : table_find(&table, p->typed, 2);
    if (!row || got == '?') return FAIL(err, QUERN_ERR_ARGUMENT, "unknown option");
    if (row->option->kind == KIND_REFUSED) return refuse(row, err);
    TRY(store_option(row, value, err));
    row->given = row->typed = true;
    if (row->option->kind == KIND_ACTION && !p->action) {
        p->action = row->option;
        p->action_value = value;
    }
    return QUERN_OK;
}

static QuernStatus parse(Parser *p, int argc, char **argv, QuernError *err) {
    describe_to_getopt(p);
    while (optind < argc) {
        const char *attached = NULL, *word = argv[optind];
        const int at = optind;
        p->typed[0] = '\0';
        QuernStatus status = preview(p, &argv[at], &attached, err);
        if (!status) {
            const int got = getopt_long(argc, argv, p->shorts, p->longs, NULL);
            argv[at] = (char *)word;
            if (got == -1) break;
            if (got == GOT_OPERAND)
                p->operands[p->n_operands++] = optarg;
            else
                status = take_option(p, got, attached ? attached : optarg, err);
            /* More likely a flag that we do not know than a cluster of letters. */
            if (got == '?') snprintf(p->typed, sizeof(p->typed), "%s", word);
        }
        if (status) {
            qn_error_prefix(err, p->typed);
            return status;
        }
    }
    while (optind < argc) p->operands[p->n_operands++] = argv[optind++];
    return QUERN_OK;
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

    int status = parse(&parser, argc, argv, &err) ? report_usage_error(&err) : EXIT_OK;
    cli.verbosity = quiet ? -1 : verbose;
    if (!status && !parser.action && read_environment(&table, &err))
        status = report_usage_error(&err);
    if (!status)
        status = parser.action ? parser.action->action(parser.action_value)
                               : check_and_run(tool, parser.n_operands, parser.operands);
    free(parser.operands);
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
