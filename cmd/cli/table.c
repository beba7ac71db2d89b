/* Flattening a tool's option tables, and the text that --help and the man page share. */
#include "cli/table.h"

#include <string.h>

Row *table_find(Table *table, const char *name, size_t length) {
    for (Row *row = table->rows; row < table->rows + table->n_rows; row++)
        for (int i = 0; i < row->n_names; i++)
            if (strncmp(row->names[i], name, length) == 0 && !row->names[i][length]) return row;
    return NULL;
}

/* A tool may put its own rows ahead of a shared group's, under the same heading. */
static bool is_in_section(const Table *table, const char *heading) {
    for (int i = table->n_rows; heading && i--;)
        if (table->rows[i].heading) return !strcmp(table->rows[i].heading, heading);
    return false;
}

static bool add_row(Table *table, const Option *option) {
    Row row = {.option = option, .names = table->names + table->n_names};
    for (const char *name = option->names; *name; name += strspn(name, " ")) {
        const size_t length = strcspn(name, " ");
        if (length >= sizeof(Name) || table->n_names + row.n_names == MAX_NAMES) return false;
        if (!table_find(table, name, length)) memcpy(row.names[row.n_names++], name, length);
        name += length;
    }
    if (!row.n_names) return true;
    if (table->n_rows == MAX_ROWS) return false;
    if (!is_in_section(table, table->next_heading)) row.heading = table->next_heading;
    table->next_heading = NULL;
    table->n_names += row.n_names;
    table->rows[table->n_rows++] = row;
    return true;
}

bool table_add(Table *table, const Option *options) {
    for (const Option *o = options; o->names || o->heading || o->group; o++) {
        if (o->heading) table->next_heading = o->heading;
        if (o->group && !table_add(table, o->group)) return false;
        if (o->names && !add_row(table, o)) return false;
    }
    return true;
}

const char *option_help(const Option *option) {
    static char text[2048];
#define APPEND(...) snprintf(text + strlen(text), sizeof(text) - strlen(text), __VA_ARGS__)
    text[0] = '\0';
    APPEND("%s", option->help);
    for (int i = 0; option->choices && option->choices[i]; i++)
        APPEND("%s%s", i ? ", " : ": ", option->choices[i]);
    if (option->initial) APPEND(" (default: %s)", option->initial);
#undef APPEND
    return text;
}

const char *paragraph_end(const char *prose) {
    const char *end = strstr(prose, "\n\n");
    if (end) return end;
    end = strchr(prose, '\0');
    return end > prose && end[-1] == '\n' ? end - 1 : end;
}
