/* JSON Schema to GBNF, for the files of this folder.
 *
 * The grammar may leave valid values out, as docs/grammars.md lists, but never lets an invalid one
 * in. Each rule stands for a Demand: all the schemas that one value must satisfy. That is how $ref,
 * allOf and the keywords beside an anyOf come together, and equal demands share a rule, which is
 * how recursion ends. */
#pragma once

#include "format/json.h"
#include "grammar/terms.h"

enum { MAX_DEMANDS = 64 };

typedef struct Demand {
    /* Schemas in their order, and marks: a list of alternatives of which one has been added, or
     * JSON's null once a value of the enum has been. Marks have no keywords. */
    const json_t *parts[MAX_DEMANDS];
    int count;
    bool impossible;
} Demand;

#define EACH_PART(p, d)                                                                            \
    for (const json_t *const *(p) = (d)->parts; (p) < (d)->parts + (d)->count; (p)++)

enum {
    TYPE_NULL = 1,
    TYPE_BOOLEAN = 2,
    TYPE_INTEGER = 4,
    TYPE_FRACTION = 8,
    TYPE_STRING = 16,
    TYPE_ARRAY = 32,
    TYPE_OBJECT = 64,
    TYPE_NUMBER = TYPE_INTEGER | TYPE_FRACTION,
    TYPE_ANY = 127,
};

typedef struct Converter {
    const json_t *root;
    json_t *made; /* an array that owns the schemas of our own making */
    bool saw_id, saw_ref;
    Terms terms; /* whose steps count all the work */
    Interner patterns;
    Buffer pattern_terms;
    Interner places; /* in automata, whose edges are known */
    Buffer edges, edge_ends, steps;

    /* What has been asked for. Rule @sN is demand N, @tN a term's state and @cN a character. */
    Interner demands, states, sets;
    Buffer *gbnf;
    const char *name;
    QuernError *err;
} Converter;

/* demand.c */

/* Puts the place of a schema and its keyword before the message just recorded. */
void qn_schema_place(const Converter *c, const json_t *schema, const char *keyword);

#define REFUSE(c, schema, keyword, status, ...)                                                    \
    (qn_error_set((c)->err, status, __VA_ARGS__), qn_schema_place(c, schema, keyword),             \
     (QuernStatus)(status))

/* Checks a schema, which may be NULL, and adds it with all that it refers to. */
QuernStatus qn_demand_add(Converter *c, Demand *d, const json_t *schema);
QuernStatus qn_demand_mark(Converter *c, Demand *d, const json_t *mark);

/* The first anyOf or oneOf that is still open, or NULL; and the demand with one of it taken. */
const json_t *qn_demand_choice(const Demand *d, const json_t **owner);
QuernStatus qn_demand_branch(Converter *c, const Demand *d, const json_t *choice, size_t i,
                             Demand *branch);

/* The types that are valid, or the fewer that are written. */
unsigned qn_demand_types(const Demand *d, bool written);
unsigned qn_value_type(const json_t *value);

/* Refuses the keywords that we lack, if they bear on these types. */
QuernStatus qn_demand_refuse(Converter *c, const Demand *d, unsigned types);

/* The tightest of such keywords as minItems and maxItems. */
CodeRange qn_demand_sizes(const Demand *d, const char *least, const char *most);

/* scalars.c */

/* The first schema with an enum or a const that is still open, or NULL; and its values, to NULL. */
const json_t *qn_demand_values(const Demand *d);
const json_t *qn_listed_value(const json_t *owner, size_t i);

/* Whether a value that `owner` lists may be valid. It is exact for scalars, once no choice is open.
 */
QuernStatus qn_demand_admits(Converter *c, const Demand *d, const json_t *owner,
                             const json_t *value, bool *admits);

QuernStatus qn_pattern_term(Converter *c, const json_t *schema, const char *keyword, Text pattern,
                            Term *term);
QuernStatus qn_string_term(Converter *c, const Demand *d, Term *term);

/* numbers.c */

enum { DECIMAL_SIZE = 352 };

/* The fewest digits that read back the same, without an exponent. */
void qn_decimal(char text[DECIMAL_SIZE], double value);

/* Both ends are included. */
typedef struct Interval {
    double low, high;
} Interval;

Interval qn_number_interval(const Demand *d);

/* What the keywords ask of a plain decimal, and the numbers that are written. */
QuernStatus qn_number_limits(Converter *c, const Demand *d, Term *term);
QuernStatus qn_number_term(Converter *c, const Demand *d, bool whole, Term *term);

/* containers.c */

QuernStatus qn_demand_element(Converter *c, const Demand *d, size_t index, Demand *element);
QuernStatus qn_demand_member(Converter *c, const Demand *d, Text key, Demand *member);

/* The keys that are named, in order, each with true if it is always written. NULL without memory.
 * Keys that are not named are written only if the demand is open. */
json_t *qn_demand_keys(Converter *c, const Demand *d);
bool qn_demand_is_open(const Demand *d);

/* They write the rules @aN-0 and @oN-0-0, for demand N. */
QuernStatus qn_write_array(Converter *c, const Demand *d, uint32_t id);
QuernStatus qn_write_object(Converter *c, const Demand *d, uint32_t id);

/* exclusive.c */

/* Refuses a oneOf unless what is written for each alternative fails all the others. */
QuernStatus qn_check_exclusive(Converter *c, const Demand *d, const json_t *owner);

/* spell.c */

/* Appends GBNF, with the rules' prefix in the place of each @. */
void qn_put(Converter *c, const char *format, ...) PRINTF_LIKE(2, 3);

void qn_put_bounds(Converter *c, uint32_t least, uint32_t most);

/* These append a reference or a literal, after a space. */
void qn_put_demand(Converter *c, const Demand *d);
void qn_put_string(Converter *c, Text text);

void qn_write_set(Converter *c, uint32_t id);

/* automaton.c */

/* Appends a reference, whose rules the second function writes later. */
void qn_put_term(Converter *c, Term term, bool quoted);
void qn_write_state(Converter *c, uint32_t id);
