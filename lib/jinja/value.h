/* Python's values, as far as a template can see them, and the run that owns them.
 *
 * A run takes all its memory from one arena, so a failure simply jumps back to where the run began.
 * Anything that loops pays in steps, and anything that recurses counts its depth. */
#pragma once

#include <assert.h>
#include <setjmp.h>

#include "jinja/template.h"
#include "tokenizer/fields.h"
#include "tokenizer/unicode.h"

typedef struct ArenaBlock ArenaBlock;

typedef struct Run {
    ArenaBlock *blocks;
    uint8_t *next;
    size_t room, memory, steps;
    time_t now;
    int depth, line;
    QuernStatus status;
    QuernError *err;
    jmp_buf escape;
} Run;

/* Calls `job` with a zeroed run, whose blocks the caller then frees. */
QuernStatus qn_tpl_attempt(Run *r, void (*job)(Run *r, void *arg), void *arg, QuernError *err);
void qn_tpl_free_blocks(ArenaBlock *blocks);

_Noreturn void qn_tpl_fail(Run *r, QuernStatus status, const char *format, ...) PRINTF_LIKE(3, 4);
#define RAISE(r, ...) qn_tpl_fail(r, QUERN_ERR_ARGUMENT, __VA_ARGS__)
#define BAD_SYNTAX(r, ...) qn_tpl_fail(r, QUERN_ERR_FORMAT, __VA_ARGS__)
#define UNSUPPORTED(r, ...) qn_tpl_fail(r, QUERN_ERR_UNSUPPORTED, "quern lacks " __VA_ARGS__)
#define PAST_LIMIT(r, ...) qn_tpl_fail(r, QUERN_ERR_UNSUPPORTED, "passes the limit of " __VA_ARGS__)

/* The memory is not zeroed. */
void *qn_tpl_alloc(Run *r, size_t count, size_t size);
void *qn_tpl_copy(Run *r, const void *data, size_t size);
#define NEW(r, type, ...) ((type *)qn_tpl_copy(r, &(type){__VA_ARGS__}, sizeof(type)))

/* Returns an array with room for one more than `count`. */
void *qn_tpl_grow(Run *r, void *array, size_t count, size_t *capacity, size_t size);

/* How many bytes one step of the run's budget pays for. */
enum { BYTES_COPIED = 64, BYTES_SEARCHED = 16, BYTES_DECODED = 4 };

static inline void spend(Run *r, size_t steps) {
    if (steps > TEMPLATE_MAX_STEPS - r->steps) PAST_LIMIT(r, "%d steps", TEMPLATE_MAX_STEPS);
    r->steps += steps;
}

static inline void descend(Run *r) {
    spend(r, 1);
    if (++r->depth > TEMPLATE_MAX_DEPTH) PAST_LIMIT(r, "%d levels of depth", TEMPLATE_MAX_DEPTH);
}

static inline void ascend(Run *r) {
    assert(r->depth > 0);
    r->depth--;
}

/* A zeroed one is empty, and ready to be added to. */
typedef struct String {
    const char *data;
    const uint8_t *origins; /* NULL if all of it is the template's */
    size_t size;
    size_t capacity; /* 0 unless the bytes after it are free for this one string to grow into */
} String;

typedef enum ValueKind {
    V_ABSENT, /* an argument that was not given */
    V_UNDEFINED,
    V_NONE,
    V_BOOL,
    V_INT,
    V_FLOAT,
    V_STRING,
    V_LIST,
    V_TUPLE,
    V_RANGE,
    V_VIEW,      /* of a dict's keys, values or items */
    V_GENERATOR, /* worked out at once, but like Python's it has no length and is read only once */
    V_DICT,
    V_NAMESPACE,
    V_LOOP,
    V_MACRO,
    V_FUNCTION,
} ValueKind;

typedef struct Value {
    ValueKind kind;
    bool markup; /* a string that `safe` has marked: whatever is added to it gets escaped */
    union {
        int64_t integer;
        double real;
        String *string; /* for V_UNDEFINED, the name that was not found, or NULL */
        struct List *list;
        struct Dict *dict;
        struct Loop *loop;
        struct Macro *macro;
        struct Function *function;
    };
} Value;

typedef struct List {
    Value *values; /* NULL for a range, or a list made of one */
    size_t count, capacity;
    int64_t start, stop, step; /* of a range */
    const char *view;          /* a view's name in Python */
} List;

typedef struct Pair {
    Value key, value;
} Pair;

typedef struct Dict {
    Pair *pairs;
    size_t count, capacity;
} Dict;

#define UNDEFINED ((Value){.kind = V_UNDEFINED})
#define NONE ((Value){.kind = V_NONE})

static inline Value bool_value(bool truth) {
    return (Value){.kind = V_BOOL, .integer = truth};
}

static inline Value int_value(int64_t integer) {
    return (Value){.kind = V_INT, .integer = integer};
}

static inline Value float_value(double real) {
    return (Value){.kind = V_FLOAT, .real = real};
}

static inline Value string_value(Run *r, String s) {
    if (!s.data) s.data = "";
    return (Value){.kind = V_STRING, .string = qn_tpl_copy(r, &s, sizeof(s))};
}

/* A string that is markup if another is. */
static inline Value string_like(Run *r, String s, Value other) {
    Value value = string_value(r, s);
    value.markup = other.markup;
    return value;
}

static inline Value list_value(Run *r, ValueKind kind, List list) {
    return (Value){.kind = kind, .list = qn_tpl_copy(r, &list, sizeof(list))};
}

static inline bool is_integer(Value v) {
    return v.kind == V_INT || v.kind == V_BOOL;
}

static inline bool is_numeric(Value v) {
    return is_integer(v) || v.kind == V_FLOAT;
}

static inline bool is_array(Value v) {
    return v.kind == V_LIST || v.kind == V_TUPLE;
}

/* Whether an argument was given, as something other than None. */
static inline bool is_given(Value v) {
    return v.kind != V_ABSENT && v.kind != V_NONE;
}

static inline Value list_at(const List *list, size_t i) {
    return list->values ? list->values[i] : int_value(list->start + (int64_t)i * list->step);
}

/* Text that counts as the template's own. It is borrowed, not copied. */
static inline String own(Text text) {
    return (String){.data = text.data, .size = text.size};
}
#define OWN(literal) own(TEXT(literal))

static inline Text string_text(String s) {
    return (Text){s.data, s.size};
}

static inline bool string_is(String s, const char *word) {
    return text_equal(string_text(s), text_of(word));
}

static inline String substring(String s, size_t start, size_t end) {
    if (start >= end) return OWN("");
    return (String){s.data + start, s.origins ? s.origins + start : NULL, end - start, 0};
}

static inline TextOrigin origin_at(String s, size_t at) {
    return s.origins ? s.origins[at] : FROM_TEMPLATE;
}

static inline Char char_at(String s, size_t at) {
    return read_char((const uint8_t *)s.data + at, s.size - at);
}

static inline Char char_before(String s, size_t at) {
    return qn_last_char((const uint8_t *)s.data, at);
}

static inline bool is_python_space(int32_t code) {
    return char_class(code) & CHAR_WHITE || (code >= 0x1c && code <= 0x1f);
}

/* run.c */
void qn_tpl_add(Run *r, String *out, String s);
void qn_tpl_add_as(Run *r, String *out, Text text, TextOrigin origin);
void qn_tpl_add_char(Run *r, String *out, int32_t code, TextOrigin origin);
void qn_tpl_add_copies(Run *r, String *out, String s, int64_t count);
void qn_tpl_addf(Run *r, String *out, TextOrigin origin, const char *format, ...) PRINTF_LIKE(4, 5);
void qn_tpl_push(Run *r, List *list, Value value);

/* value.c */
const char *qn_tpl_type(Value v);
_Noreturn void qn_tpl_type_error(Run *r, Value v, const char *wanted);
String qn_tpl_string(Run *r, Value v);
int64_t qn_tpl_integer(Run *r, Value v, int64_t if_absent);
double qn_tpl_real(Run *r, Value v);
bool qn_tpl_truth(Value v);
bool qn_tpl_equal(Run *r, Value a, Value b);
enum { UNORDERED = 2 };
int qn_tpl_order(Run *r, Value a, Value b); /* -1, 0, 1 or UNORDERED */
void qn_tpl_sort(Run *r, Pair *pairs, size_t count, bool reverse);
Value *qn_tpl_find(Run *r, const Dict *dict, Value key);
void qn_tpl_need_hashable(Run *r, Value key);
void qn_tpl_put(Run *r, Dict *dict, Value key, Value value);
Value qn_tpl_from_json(Run *r, const JsonPlace *place, OriginRule *rule);

/* access.c */
size_t qn_tpl_length(Run *r, Value v);
List qn_tpl_items(Run *r, Value v); /* what a loop over it would see */
enum { VIEW_KEYS, VIEW_VALUES, VIEW_ITEMS };
List qn_tpl_view(Run *r, const Dict *dict, int view);
Value qn_tpl_range(Run *r, int64_t start, int64_t stop, int64_t step);
Value qn_tpl_attribute(Run *r, Value v, Value name);
Value qn_tpl_item(Run *r, Value v, Value key);
Value qn_tpl_slice(Run *r, Value v, Value start, Value stop, Value step);
size_t qn_tpl_offset(Run *r, String s, int64_t index); /* of a character, clamped as in a slice */
size_t qn_tpl_count_chars(Run *r, String s);

/* operators.c */
typedef enum Operator {
    DO_ADD,
    DO_SUBTRACT,
    DO_MULTIPLY,
    DO_DIVIDE,
    DO_FLOOR_DIVIDE,
    DO_MODULO,
    DO_POWER,
    DO_CONCAT,
    DO_EQUAL,
    DO_UNEQUAL,
    DO_LESS,
    DO_AT_MOST,
    DO_GREATER,
    DO_AT_LEAST,
    DO_IN,
    DO_NOT_IN,
    N_OPERATORS
} Operator;
extern const char *const qn_tpl_operators[N_OPERATORS];
Value qn_tpl_operate(Run *r, Operator op, Value a, Value b);
Value qn_tpl_negate(Run *r, Value v);

/* print.c */
String qn_tpl_str(Run *r, Value v);
void qn_tpl_repr(Run *r, String *out, Value v);
Value qn_tpl_escape(Run *r, Value v);

/* format.c */
Value qn_tpl_percent(Run *r, String format, Value values);

/* strings.c */
enum { TRIM_LEFT = 1, TRIM_RIGHT = 2, TRIM_BOTH = 3 };
String qn_tpl_strip(Run *r, String s, Value chars, int sides);
size_t qn_tpl_search(Run *r, String s, size_t from, String wanted); /* SIZE_MAX if absent */
List qn_tpl_lines(Run *r, String s, bool keep_ends);

/* letters.c */
typedef enum Casing {
    CASE_LOWER,
    CASE_UPPER,
    CASE_CAPITAL,
    CASE_TITLE, /* Python's */
    CASE_WORDS, /* Jinja's title */
} Casing;
String qn_tpl_recase(Run *r, String s, Casing casing);

/* Those with names come last; the others have V_ABSENT for a key. */
typedef struct Args {
    const Pair *pairs;
    size_t count, n_positional;
} Args;

enum { MAX_PARAMS = 4 };

typedef struct Call {
    Value self; /* what is filtered or tested, or owns the method */
    Value args[MAX_PARAMS];
    Args all;
    int option; /* from the Builtin's row, where several share one function */
} Call;

typedef Value Native(Run *r, const Call *c);

/* A filter, test, method or global function. A table of them ends with a zeroed row. */
typedef struct Builtin {
    const char *name;
    Native *run; /* NULL if we lack it */
    int option, n_required;
    const char *params[MAX_PARAMS]; /* "*" takes anything, and leaves it in `all` */
} Builtin;

typedef struct Function {
    const Builtin *builtin;
    Value self;
} Function;

extern const Builtin qn_tpl_string_methods[], qn_tpl_list_filters[], qn_tpl_value_filters[];
Native qn_tpl_replace, qn_tpl_pad, qn_tpl_change_case, qn_tpl_classify, qn_tpl_format,
    qn_tpl_tojson;
enum { PAD_LEFT, PAD_RIGHT, PAD_CENTER, PAD_ZEROS };
enum { ALL_LOWER, ALL_UPPER, ALL_SPACE, ALL_ALPHA, ALL_DECIMAL, ALL_ALNUM, ALL_ASCII };

/* builtins.c */
const Builtin *qn_tpl_filter(String name);
const Builtin *qn_tpl_test(String name);
const Builtin *qn_tpl_global(String name);
bool qn_tpl_method(Run *r, Value self, Value name, Value *method);
Value qn_tpl_call(Run *r, const Builtin *builtin, Value self, Args args);

/* execute.c */
Value qn_tpl_loop_field(Run *r, struct Loop *loop, Value name);
