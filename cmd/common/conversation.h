/* What the files behind chat and interactive mode share. */
#pragma once

#include "base/buffer.h"
#include "common/generation.h"

enum { SWITCH_AUTO, SWITCH_ON, SWITCH_OFF };

/* Fills an int32_t with one of those. */
OptionCall parse_auto_switch;

typedef struct ChatFlags {
    bool conversation; /* -cnv, which unlike --chat goes on after a prompt */
    bool interactive, interactive_first, multiline, simple_io;
    const char *in_prefix, *in_suffix;
    bool in_prefix_bos;
    int32_t color, reasoning; /* of those three */
    int32_t reasoning_budget;
    bool preserve_reasoning;
} ChatFlags;

extern ChatFlags chat_flags;

/* The first makes a prompt of any messages, which have the first of the generator's pictures. The
 * second makes `prompt` of `messages`. */
QuernStatus generator_render(const Generator *g, const json_t *messages, Prompt *prompt,
                             ReplyStart *start, QuernError *err);
QuernStatus generator_lay_out(Generator *g, QuernError *err);

/* Adds the answer that was just generated to `messages`. */
QuernStatus generator_remember_answer(Generator *g, QuernError *err);

/* Interactive mode without a template: one text, which the user and the model extend in turn. */
typedef struct Transcript {
    Buffer opening;       /* the prompt's ids */
    Buffer asked;         /* the ids that the latest answer continued */
    Buffer ids;           /* all of them so far */
    Bytes prefix, suffix; /* around the user's text; terminated */
    Text opening_cue;     /* the reverse prompt with which the prompt ends, or none */
    Text cue;             /* likewise for all of it */
    int64_t n_dropped, n_dropped_from_asked; /* by context shifts, which `ids` and `asked` lack */
} Transcript;

/* Starts from `prompt_text`. Free it even after a failure. */
QuernStatus transcript_open(Transcript *t, const Generator *g, QuernError *err);
void transcript_free(Transcript *t);

/* Goes back to the prompt. */
QuernStatus transcript_clear(Transcript *t, QuernError *err);

/* Each sets `prompt`: to the text with the user's `prompt_text` added, or to what the latest answer
 * continued. The transcript changes only when it is given the answer. */
QuernStatus transcript_ask(const Transcript *t, Generator *g, QuernError *err);
QuernStatus transcript_ask_again(const Transcript *t, Generator *g, QuernError *err);

QuernStatus transcript_remember_answer(Transcript *t, const Generator *g, QuernError *err);
