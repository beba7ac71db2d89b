/* llama.cpp's flags and variables, and what happens to those that a tool's own options lack. */
#pragma once

#include "cli/table.h"

typedef enum LlamaClass {
    LLAMA_OURS,    /* the tools have it; listed for its variable, or for programs that idle on it */
    LLAMA_DEFAULT, /* asks for what quern always does */
    LLAMA_TUNING,  /* cannot change a result or weaken a guard: the run goes on, with a warning */
    LLAMA_REFUSED,
} LlamaClass;

/* As a number of values: one if the next word is on, off or the like, and otherwise "1". */
enum { OPTIONAL_SWITCH = -1 };

typedef struct LlamaFlag {
    const char *names; /* one flag's spellings; without a variable, those of several flags */
    int n_values;
    unsigned tools;
    /* Its spellings after LLAMA_ARG_, or whole if they have another prefix. NO_NAME also stands
     * for NAME=0. */
    const char *variable;
    const char *advice;   /* with a refusal */
    const char *neutral;  /* values that ask for nothing, parted by bars */
    const char *lacking;  /* values that the class applies to even where a tool has the flag */
    const char *excluded; /* flags that the variable gives way to, as it does to its own */
    LlamaClass class;
} LlamaFlag;

/* The first row that a tool knows counts. It ends with {0}. */
enum { MAX_LLAMA_FLAGS = 256 };
extern const LlamaFlag llama_flags[];

/* What a flag does in the program that a tool replaces, which may take it and do nothing. */
typedef enum LlamaUse { USE_UNKNOWN, USE_IDLE, USE_ACTIVE } LlamaUse;
LlamaUse llama_use(const LlamaFlag *flag, const Tool *tool);

bool reads_variables(const Tool *tool);

/* Takes the next of a list's words, which `separator` parts. A NULL list has none. */
bool next_word(const char **list, char separator, Text *word);
bool has_word(const char *list, char separator, Text word);

/* The row for this name in a tool, or in any if `tool` is NULL; or else NULL. */
const LlamaFlag *llama_find(const Tool *tool, Text name);

/* The flags and variables that a run will do without, or that it cannot. */
typedef struct Unmet {
    char ignored[MESSAGE_SIZE - 64], refused[MESSAGE_SIZE - 64], advice[1024];
    bool typed[MAX_LLAMA_FLAGS];
} Unmet;

/* Each notes a flag under the name that the user gave. The first is for one that the tool lacks.
 * The second is for one that it has, and returns whether to store the value. */
void note_flag(Unmet *unmet, const Tool *tool, const LlamaFlag *flag, const char *name,
               const char *value);
bool note_value(Unmet *unmet, const Row *row, const LlamaFlag *flag, const char *name,
                const char *value);
void note_ignored(Unmet *unmet, const char *name);

/* One error or else one warning, if there is anything to say. Returns the exit status. */
int report_unmet(const Unmet *unmet);

/* Gives the flags that the command line left out the values of llama.cpp's variables. */
QuernStatus read_environment(Table *table, Unmet *unmet, QuernError *err);

/* The variable that stands for a row, or NULL. It lasts until the next call. */
const char *variable_of(const Table *table, const Row *row);
