/* Sorting the flags of llama.cpp that a tool lacks into one warning or one error. */
#include "cli/llama.h"

#include <string.h>
#include <strings.h>

bool next_word(const char **list, char separator, Text *word) {
    if (!*list) return false;
    const char *end = strchr(*list, separator);
    *word = end ? (Text){*list, (size_t)(end - *list)} : text_of(*list);
    *list = end ? end + 1 : NULL;
    return true;
}

bool has_word(const char *list, char separator, Text word) {
    for (Text item; next_word(&list, separator, &item);)
        if (text_equal(item, word)) return true;
    return false;
}

const LlamaFlag *llama_find(const Tool *tool, Text name) {
    for (const LlamaFlag *flag = llama_flags; flag->names; flag++)
        if (has_word(flag->names, ' ', name) && (!tool || llama_use(flag, tool))) return flag;
    return NULL;
}

/* Numbers go by value, so that 0.00 is 0. */
static bool is_neutral(const LlamaFlag *flag, const char *value) {
    const char *list = flag->neutral;
    for (Text word; next_word(&list, '|', &word);) {
        Name neutral;
        snprintf(neutral, sizeof(neutral), "%.*s", (int)word.size, word.data);
        if (!strcasecmp(value, neutral)) return true;
        double ours, theirs;
        if (!parse_real(neutral, -1e9, 1e9, &ours, NULL) &&
            !parse_real(value, -1e9, 1e9, &theirs, NULL) && ours == theirs)
            return true;
    }
    return false;
}

/* Appends "; item" or ", item", unless the list has it already. */
static void add_once(char *list, size_t size, char separator, const char *item) {
    const char *rest = list;
    for (Text word; next_word(&rest, separator, &word); rest += rest != NULL)
        if (text_equal(word, text_of(item))) return;
    const size_t used = strlen(list);
    if (used)
        snprintf(list + used, size - used, "%c %s", separator, item);
    else
        snprintf(list, size, "%s", item);
}

void note_ignored(Unmet *unmet, const char *name) {
    add_once(unmet->ignored, sizeof(unmet->ignored), ',', name);
}

static void note_refused(Unmet *unmet, const LlamaFlag *flag, const char *name) {
    add_once(unmet->refused, sizeof(unmet->refused), ',', name);
    if (flag->advice) add_once(unmet->advice, sizeof(unmet->advice), ';', flag->advice);
}

void note_flag(Unmet *unmet, const Tool *tool, const LlamaFlag *flag, const char *name,
               const char *value) {
    if (flag->class == LLAMA_DEFAULT || (value && is_neutral(flag, value))) return;
    if (flag->class == LLAMA_TUNING || llama_use(flag, tool) == USE_IDLE)
        note_ignored(unmet, name);
    else
        note_refused(unmet, flag, name);
}

bool note_value(Unmet *unmet, const Row *row, const LlamaFlag *flag, const char *name,
                const char *value) {
    bool is_met = true;
    for (Text item; next_word(&value, ',', &item);) {
        if (!has_word(flag->lacking, '|', item)) continue;
        char both[2 * sizeof(Name)];
        snprintf(both, sizeof(both), "%s%c%.*s", name, *name == '-' ? ' ' : '=', (int)item.size,
                 item.data);
        if (flag->class == LLAMA_TUNING)
            note_ignored(unmet, both);
        else
            note_refused(unmet, flag, both);
        is_met = false;
    }
    return is_met || row->option->kind == KIND_CALL; /* which may take the rest of a list */
}

int report_unmet(const Unmet *unmet) {
    if (*unmet->refused)
        return report_usage_hinted(unmet->advice, "%s: not supported", unmet->refused);
    if (*unmet->ignored)
        report_warning("%s: ignored, as quern has no such setting", unmet->ignored);
    return EXIT_OK;
}
