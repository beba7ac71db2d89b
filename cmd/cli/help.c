/* Printing --help from a tool's table of options. */
#include <string.h>

#include "cli/table.h"

enum { WIDTH = 80, HELP_COLUMN = 30 };

/* Fills lines with words, starting at `column`, and ends the last line. */
static void print_wrapped(const char *text, const char *end, int column, int indent) {
    for (bool first = true; text < end; first = false) {
        const int length = (int)MIN(strcspn(text, " \n"), (size_t)(end - text));
        if (!first && column + 1 + length > WIDTH)
            column = printf("\n%*s", indent, "") - 1;
        else if (!first)
            column += printf(" ");
        column += printf("%.*s", length, text);
        text += length + strspn(text + length, " \n");
    }
    putchar('\n');
}

static void print_prose(const char *text) {
    while (*text) {
        const char *end = paragraph_end(text);
        putchar('\n');
        if (*text == ' ')
            printf("%.*s\n", (int)(end - text), text);
        else
            print_wrapped(text, end, 0, 0);
        text = end + strspn(end, "\n");
    }
}

static void print_row(const Row *row) {
    int column = 0;
    for (int i = 0; i < row->n_names; i++) column += printf("%s%s", i ? ", " : "  ", row->names[i]);
    if (row->option->value) column += printf(" %s", row->option->value);
    if (column + 2 > HELP_COLUMN) {
        putchar('\n');
        column = 0;
    }
    printf("%*s", HELP_COLUMN - column, "");
    const char *help = option_help(row->option);
    print_wrapped(help, help + strlen(help), HELP_COLUMN, HELP_COLUMN);
}

void print_help(const Table *table) {
    const Tool *tool = table->tool;
    for (const char *form = tool->usage; *form; form += strspn(form, "\n")) {
        const int length = (int)strcspn(form, "\n");
        printf("%-6s quern-%s %.*s\n", form == tool->usage ? "Usage:" : "", tool->name, length,
               form);
        form += length;
    }
    print_prose(tool->description);

    for (const Row *row = table->rows; row < table->rows + table->n_rows; row++) {
        if (row->heading) printf("\n%s:\n", row->heading);
        print_row(row);
    }

    printf("\nExamples:\n");
    for (const Example *example = tool->examples; example->command; example++) {
        printf("  ");
        print_wrapped(example->purpose, strchr(example->purpose, '\0'), 2, 2);
        printf("    %s\n", example->command);
    }
    printf("\nSee also quern-%s(1) and quern(7).\n", tool->name);
}
