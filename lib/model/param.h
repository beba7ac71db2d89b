/* Storing the values of a family's rows, for the files that read them from somewhere. `name` is
 * what that place calls the value. */
#pragma once

#include "model/family.h"

static inline bool is_list(const Param *p) {
    return p->kind == PARAM_LAYERS || p->kind == PARAM_INTS || p->kind == PARAM_REALS;
}

/* Value i of a row that is given as one number. For PARAM_LAYERS that is an interval: every n-th
 * layer is false, and with 0 none is. */
static inline double value_from_number(const Param *p, double number, int i) {
    if (p->kind != PARAM_LAYERS) return number;
    return number == 0 || (i + 1) % (int)number != 0;
}

/* As for a fallback or a class's default, which are not checked. */
void qn_param_fill(Hyper *h, const Param *p, double value);

/* Checks that a row can be a list of this length. */
QuernStatus qn_param_take_length(const Hyper *h, const Param *p, const char *name, size_t length,
                                 QuernError *err);

/* `index` is a place in a list, or WHOLE for a value that stands alone. */
enum { WHOLE = -1 };
QuernStatus qn_param_take_number(Hyper *h, const Param *p, const char *name, int index,
                                 double value, QuernError *err);
QuernStatus qn_param_take_choice(Hyper *h, const Param *p, const char *name, int index, Text value,
                                 QuernError *err);

/* Always fails, saying what kind of value the row needs. */
QuernStatus qn_param_refuse(const Hyper *h, const Param *p, const char *name, QuernError *err);
