/* Printing a tool's manual page, as roff, from its table of options. */
#include <ctype.h>
#include <string.h>

#include "cli/llama.h"

/* The date of the release, and not of the build: the pages are committed. */
#define RELEASE_DATE "2026-12-25"

enum { SOURCE_WIDTH = 78 };

/* Writes text so that roff shows it as it is, and so that commands can be copied from the page. */
static int print_roff(const char *text, const char *end, bool starts_line) {
    static const char *const escapes[128] = {
        ['\\'] = "\\e",  ['-'] = "\\-",   ['\''] = "\\(aq",
        ['`'] = "\\(ga", ['^'] = "\\(ha", ['~'] = "\\(ti",
    };
    int size = 0;
    for (; text < end; starts_line = *text++ == '\n') {
        const unsigned char c = *text;
        if (starts_line && c == '.') size += printf("\\&");
        size += c < COUNT(escapes) && escapes[c] ? printf("%s", escapes[c]) : printf("%c", c);
    }
    return size;
}

static void print_word(const char *before, const char *word, const char *after) {
    fputs(before, stdout);
    print_roff(word, strchr(word, '\0'), false);
    fputs(after, stdout);
}

/* Starts each sentence on a new line, as roff prefers. */
static void print_filled(const char *text, const char *end) {
    int column = 0;
    while (text < end) {
        const int length = (int)MIN(strcspn(text, " \n"), (size_t)(end - text));
        const char *next = text + length + strspn(text + length, " \n");
        column += print_roff(text, text + length, column == 0) + 1;
        const bool sentence_ends = length && text[length - 1] == '.';
        /* Escapes make a word longer, so leave it room to double. */
        const bool full = column + 2 * strcspn(next, " \n") > SOURCE_WIDTH;
        if (next >= end || sentence_ends || full) column = 0;
        putchar(column ? ' ' : '\n');
        text = next;
    }
}

static void print_phrase(const char *text) {
    print_filled(text, strchr(text, '\0'));
}

static void print_verbatim(const char *text, const char *end) {
    puts(".EX");
    print_roff(text, end, true);
    puts("\n.EE");
}

static void print_section(const char *title, const char *prose) {
    printf(".SH ");
    for (; *title; title++) putchar(toupper((unsigned char)*title));
    putchar('\n');
    for (const char *text = prose; *text;) {
        const char *end = paragraph_end(text);
        if (text != prose) puts(".PP");
        if (*text == ' ')
            print_verbatim(text, end);
        else
            print_filled(text, end);
        text = end + strspn(end, "\n");
    }
}

static void print_synopsis(const Tool *tool) {
    puts(".SH SYNOPSIS");
    for (const char *form = tool->usage; *form; form += strspn(form, "\n")) {
        const char *end = form + strcspn(form, "\n");
        print_word(form == tool->usage ? ".B quern\\-" : ".br\n.B quern\\-", tool->name, "\n");
        print_filled(form, end);
        form = end;
    }
}

static void print_row(const Row *row) {
    puts(".TP");
    for (int i = 0; i < row->n_names; i++) print_word(i ? ", \\fB" : "\\fB", row->names[i], "\\fR");
    if (row->option->value) print_word(" \\fI", row->option->value, "\\fR");
    putchar('\n');
    print_phrase(option_help(row->option));
}

static void print_options(const Table *table) {
    puts(".SH OPTIONS");
    for (const Row *row = table->rows; row < table->rows + table->n_rows; row++) {
        if (row->heading && strcmp(row->heading, "Options") != 0)
            print_word(".SS ", row->heading, "\n");
        print_row(row);
    }
}

/* Prints those of a row's names that apply to the tool, and returns whether there were any. */
static bool print_llama_flag(const Table *table, const LlamaFlag *flag, const char *before) {
    const char *names = flag->names;
    bool any = false;
    for (Text name; next_word(&names, ' ', &name);) {
        if (table_find((Table *)table, name.data, name.size)) continue;
        if (llama_find(table->tool, name) != flag) continue;
        printf("%s\\fB", any ? "" : before);
        print_roff(name.data, name.data + name.size, false);
        puts("\\fR");
        any = true;
    }
    return any;
}

static void print_llama_class(const Table *table, LlamaClass class, const char *heading) {
    for (const LlamaFlag *flag = llama_flags; flag->names; flag++) {
        if (flag->class != class || llama_use(flag, table->tool) != USE_ACTIVE) continue;
        const char *before = flag->advice ? ".br\n" : "";
        if (!print_llama_flag(table, flag, *heading ? heading : before)) continue;
        heading = "";
        if (flag->neutral && *flag->neutral) print_word("(unless ", flag->neutral, ")\n");
        if (flag->advice) print_word("\\(en ", flag->advice, "\n");
    }
}

static void print_llama_flags(const Table *table) {
    print_llama_class(table, LLAMA_DEFAULT, ".SS Flags of llama.cpp that ask for the default\n");
    print_llama_class(table, LLAMA_TUNING, ".SS Flags of llama.cpp that are ignored\n");
    print_llama_class(table, LLAMA_REFUSED, ".SS Flags of llama.cpp that are refused\n");
}

static void print_variables(const Table *table) {
    const char *heading =
        ".SH ENVIRONMENT\nThese stand for flags that the command line leaves out.\n"
        ".BR quern (7)\nhas the rules.\n";
    for (const Row *row = table->rows; row < table->rows + table->n_rows; row++) {
        const char *variable = variable_of(table, row);
        if (!variable) continue;
        fputs(heading, stdout);
        heading = "";
        print_word(".TP\n.B ", variable, "\n");
        print_word("\\fB", row->names[0], "\\fR\n");
    }
}

void print_man(const Table *table) {
    const Tool *tool = table->tool;
    printf(".\\\" Generated by scripts/generate-docs from the tool's option table.\n.TH QUERN-");
    for (const char *c = tool->name; *c; c++) putchar(toupper((unsigned char)*c));
    printf(" 1 " RELEASE_DATE " \"quern %s\" \"Quern Manual\"\n.nh\n.ad l\n", quern_version());
    print_word(".SH NAME\nquern\\-", tool->name, " \\- ");
    print_word("", tool->summary, "\n");
    print_synopsis(tool);
    print_section("Description", tool->description);
    print_options(table);
    print_llama_flags(table);
    for (const Section *section = tool->sections; section && section->title; section++)
        print_section(section->title, section->prose);
    print_variables(table);
    print_section("Exit status", "0 on success, 1 on failure, 2 on bad usage, and 3 when a check "
                                 "that was asked for does not hold.");
    puts(".SH EXAMPLES");
    for (const Example *example = tool->examples; example->command; example++) {
        if (example != tool->examples) puts(".PP");
        print_phrase(example->purpose);
        puts(".IP");
        print_verbatim(example->command, strchr(example->command, '\0'));
    }
    puts(".SH SEE ALSO\n.BR quern (7)");
}
