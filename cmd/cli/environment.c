/* llama.cpp's LLAMA_ARG_* variables. Each stands for a flag that the command line left out. */
#include <string.h>

#include "cli/llama.h"

#define PREFIX "LLAMA_ARG_"

extern char **environ;

/* A row that does something in this tool comes before one that does not. */
static const LlamaFlag *find_variable(const Tool *tool, Text name) {
    const LlamaFlag *found = NULL;
    for (const LlamaFlag *flag = llama_flags; flag->names; flag++) {
        if (!has_word(flag->variable, ' ', name)) continue;
        if (llama_use(flag, tool) == USE_ACTIVE) return flag;
        found = flag;
    }
    return found;
}

/* The switch of NO_NAME for NAME, and the other way round. */
static const LlamaFlag *find_opposite(const Tool *tool, Text name) {
    Name other;
    if (text_starts(name, TEXT("NO_")))
        snprintf(other, sizeof(other), "%.*s", (int)name.size - 3, name.data + 3);
    else
        snprintf(other, sizeof(other), "NO_%.*s", (int)name.size, name.data);
    const LlamaFlag *flag = find_variable(tool, text_of(other));
    return flag && !flag->n_values ? flag : NULL;
}

static Row *row_of(const Table *table, const LlamaFlag *flag) {
    const char *names = flag->names;
    for (Text name; next_word(&names, ' ', &name);) {
        Row *row = table_find((Table *)table, name.data, name.size);
        if (row) return row;
    }
    return NULL;
}

static bool is_any_typed(Table *table, const Unmet *unmet, const char *names) {
    for (Text name; next_word(&names, ' ', &name);) {
        const Row *row = table_find(table, name.data, name.size);
        const LlamaFlag *flag = llama_find(table->tool, name);
        if (row ? row->typed : flag && unmet->typed[flag - llama_flags]) return true;
    }
    return false;
}

static QuernStatus parse_switch(const char *value, bool *on, QuernError *err) {
    static const char *const words[] = {"0",  "1",        "false",   "true", "off",
                                        "on", "disabled", "enabled", NULL};
    int32_t index;
    TRY(parse_choice(as_listed(value, words), words, &index, err));
    *on = index % 2;
    return QUERN_OK;
}

static QuernStatus read_variable(Table *table, Unmet *unmet, const char *whole, const char *value,
                                 QuernError *err) {
    const Tool *tool = table->tool;
    const bool has_prefix = text_starts(text_of(whole), TEXT(PREFIX));
    const Text name = text_of(has_prefix ? whole + strlen(PREFIX) : whole);
    const LlamaFlag *flag = find_variable(tool, name), *opposite = find_opposite(tool, name);
    if (!flag && !opposite && has_prefix) note_ignored(unmet, whole);
    if (!flag || llama_use(flag, tool) != USE_ACTIVE) return QUERN_OK; /* meant for another tool */
    if (flag->n_values) opposite = NULL;
    if (is_any_typed(table, unmet, flag->names) || is_any_typed(table, unmet, flag->excluded) ||
        (opposite && is_any_typed(table, unmet, opposite->names)))
        return QUERN_OK;

    if (!flag->n_values) {
        bool on = true; /* NO_NAME counts whatever its value */
        if (!text_starts(name, TEXT("NO_"))) TRY(parse_switch(value, &on, err));
        if (!on) flag = opposite;
        if (!flag) return QUERN_OK;
        value = NULL;
    }
    Row *row = row_of(table, flag);
    if (!row) {
        note_flag(unmet, tool, flag, whole, value);
        return QUERN_OK;
    }
    if (value && !*value && has_word(flag->neutral, '|', text_of(value))) return QUERN_OK;
    if (!note_value(unmet, row, flag, whole, value)) return QUERN_OK;
    TRY(store_option(row, value || !row->option->value ? value : "1", err));
    row->given = true;
    return QUERN_OK;
}

QuernStatus read_environment(Table *table, Unmet *unmet, QuernError *err) {
    if (!reads_variables(table->tool)) return QUERN_OK;
    for (char **entry = environ; *entry; entry++) {
        const char *equals = strchr(*entry, '=');
        if (!equals || !text_starts(text_of(*entry), TEXT("LLAMA_"))) continue;
        char name[128];
        snprintf(name, sizeof(name), "%.*s", (int)(equals - *entry), *entry);
        const QuernStatus status = read_variable(table, unmet, name, equals + 1, err);
        if (!status) continue;
        qn_error_prefix(err, name);
        return status;
    }
    return QUERN_OK;
}

const char *variable_of(const Table *table, const Row *row) {
    static Name name;
    if (!reads_variables(table->tool)) return NULL;
    for (const LlamaFlag *flag = llama_flags; flag->names; flag++) {
        if (!flag->variable || llama_use(flag, table->tool) != USE_ACTIVE) continue;
        if (row_of(table, flag) != row) continue;
        const bool is_off = text_starts(text_of(flag->variable), TEXT("NO_"));
        const char *variable = flag->variable + (is_off ? 3 : 0);
        const char *setting = is_off ? "=0" : "=1";
        snprintf(name, sizeof(name), PREFIX "%.*s%s", (int)strcspn(variable, " "), variable,
                 flag->n_values ? "" : setting);
        return name;
    }
    return NULL;
}
