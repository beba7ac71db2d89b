/* What the stages of a check share. */
#pragma once

#include "base/pool.h"
#include "model/source/source.h"
#include "study/check/check.h"

typedef struct Check {
    const CheckParams *params;
    CheckResult *result;
    Source *checkpoint, *file;
    Pool *pool;
    Stage stage; /* the one that findings go to */
} Check;

void qn_check_begin(Check *c, Stage stage);
void qn_check_progress(const Check *c, double done, double total);
void qn_fault(Check *c, const char *name, const char *format, ...) PRINTF_LIKE(3, 4);
void qn_doubt(Check *c, const char *name, const char *format, ...) PRINTF_LIKE(3, 4);
void qn_note(Check *c, const char *name, const char *format, ...) PRINTF_LIKE(3, 4);

/* Takes a "what: why" message about the file as a fault, with `name` if it has no "what". Passes on
 * only the failures that say nothing of the file. */
QuernStatus qn_fault_from(Check *c, const char *name, const QuernError *cause, QuernError *err);

/* For a file that cannot run. It needs no second finding if a stage has already said why. */
QuernStatus qn_give_up(Check *c, const QuernError *cause, QuernError *err);

/* In `size` bytes, as "text" or, where it is long, "its start"... */
const char *qn_quote(char *out, size_t size, Text text);
#define QUOTED(text) qn_quote((char[72]){0}, 72, text)

QuernStatus qn_check_metadata(Check *c, QuernError *err);
void qn_check_adapter_keys(Check *c); /* in the place of that */
QuernStatus qn_check_tokenizer(Check *c, QuernError *err);
QuernStatus qn_check_tensors(Check *c, QuernError *err);

/* The last two stages. */
struct Reference;
QuernStatus qn_check_activations(Check *c, const struct Reference *reference, QuernError *err);
QuernStatus qn_check_tower(Check *c, QuernError *err); /* in their place, for a vision file */

/* Texts for the tokenizer, each with what it is a sample of. The list ends with a zeroed entry. */
typedef struct ProbeText {
    const char *subject, *text;
} ProbeText;
extern const ProbeText qn_probe_texts[];
