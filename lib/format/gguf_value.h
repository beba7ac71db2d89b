/* A key's value: setting it from the text that a person writes, and comparing it. */
#pragma once

#include "format/gguf.h"

typedef enum ValueClass {
    VALUE_ANY,     /* no type was named */
    VALUE_EXACT,   /* as in "u16" */
    VALUE_INTEGER, /* "int" */
    VALUE_REAL,    /* "float" */
} ValueClass;

typedef struct ValueType {
    ValueClass class;
    GgufType type; /* for VALUE_EXACT */
    bool is_array;
} ValueType;

/* Takes a leading "u16:", "str:", "float[]:" or the like from `text`, if it has one. */
ValueType qn_take_value_type(Text *text);

/* Sets a key. A string is the text itself, and an array is JSON. What `type` leaves open is settled
 * by the key that is replaced, then by the convention for its name, and then by the look of the
 * text. A value that its type cannot hold is QUERN_ERR_ARGUMENT. Messages start with the name. */
QuernStatus qn_gguf_set_text(Gguf *gguf, const char *name, ValueType type, Text text,
                             QuernError *err);

/* Whether both keys exist, with one type and value. */
bool qn_gguf_same_value(const GgufKey *a, const GgufKey *b);
