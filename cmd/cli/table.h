/* A tool's nested option tables as one flat list, and the things that are printed from it. */
#pragma once

#include "base/text.h"
#include "cli/tool.h"

enum { MAX_ROWS = 256, MAX_NAMES = 512 };

typedef char Name[56];

typedef struct Row {
    const Option *option;
    const char *heading; /* set where a section starts */
    Name *names;         /* those that no earlier row took */
    int n_names;
    bool typed; /* on the command line */
    bool given; /* there, or by a variable */
} Row;

typedef struct Table {
    const Tool *tool;
    Row rows[MAX_ROWS];
    Name names[MAX_NAMES];
    int n_rows, n_names;
    const char *next_heading;
} Table;

/* Appends rows. Returns false if they do not fit. */
bool table_add(Table *table, const Option *options);

/* The row with this name, or NULL. */
Row *table_find(Table *table, const char *name, size_t length);

/* A choice as the list spells it, whatever the case of `value`; or else `value`. */
const char *as_listed(const char *value, const char *const *choices);

/* Does what the option says with a value, which is NULL if it takes none. */
QuernStatus store_option(const Row *row, const char *value, QuernError *err);

/* An option's help with its choices and default. It lasts until the next call. */
const char *option_help(const Option *option);

const char *paragraph_end(const char *prose);

void print_help(const Table *table);
void print_man(const Table *table);
void print_bash(const Table *table);
void print_zsh(const Table *table);
void print_fish(const Table *table);
