/* A request for text, on its way through the scheduler. A route opens a task, adds its prompts and
 * runs it; a dialect puts the results in the route's own words. */
#pragma once

#include "settings.h"

typedef struct Task Task;

typedef struct Input {
    Buffer ids;
    const json_t *text; /* the request's own string, if it was one */
    bool trimmed;

    Pictures pictures;
    TileSpan *spans;
    int32_t n_spans;
} Input;

/* One continuation of one input. */
typedef struct Choice {
    const Input *input;
    uint64_t seed;
    Reply *reply;
    Timings timings;
    bool begun;       /* it has had an event before this one */
    bool has_newline; /* in its text */
    size_t offset;    /* characters in the tokens whose probabilities were shown */
    size_t n_calls;
} Choice;

typedef struct Dialect {
    /* Unless the reply is streamed, a choice has one event, and the reply is made of their
     * results. Both give NULL if memory ran out, and `reply` takes over the list. */
    json_t *(*result)(Task *t, Choice *choice, const Event *event);
    json_t *(*reply)(Task *t, json_t *results);

    QuernStatus (*stream)(Task *t, Choice *choice, const Event *event, QuernError *err);
    QuernStatus (*end_stream)(Task *t, QuernError *err); /* may be NULL */
} Dialect;

enum { ID_SIZE = 40 };

struct Task {
    Request *request;
    const Dialect *dialect;
    Settings settings;
    Input inputs[MAX_CHOICES];
    size_t n_inputs;
    bool listed; /* the request had a list of prompts, if only of one */
    Choice *choices;
    size_t n_choices;
    json_t *call_schema; /* if set, the grammar allows a tool call, or with must_call only that */
    bool must_call;
    Grammar *grammar;
    Job *job;

    /* For OpenAI's routes. */
    char id[ID_SIZE];
    const char *object; /* what a reply, or each event, calls itself */
    time_t created;
    int32_t n_alternatives; /* shown for each token */
    bool echo, one_call;
    const json_t *tools;
    ReplyStart start;
};

/* Reads the settings. The request owns the task. */
QuernStatus task_open(Task **task, Request *r, const Dialect *dialect, QuernError *err);

/* Each adds inputs: those in the field `prompt`, or one that asks for infill. */
QuernStatus task_add_prompts(Task *t, QuernError *err);
struct Infill;
QuernStatus task_add_infill(Task *t, struct Infill *infill, QuernError *err);

/* Takes over a prompt's ids and spans. */
void input_take(Input *input, Prompt prompt);

/* Fails for a prompt that has `count` tokens, or at least so many. */
QuernStatus task_refuse_length(Task *t, size_t count, bool exact, QuernError *err);

/* Replies, or starts the stream. */
QuernStatus task_run(Task *t, QuernError *err);

json_t *describe_timings(const Timings *timings);

/* The probabilities of one of an event's tokens and of so many alternatives; a frozen list of those
 * of its first tokens. */
json_t *describe_token_logprobs(const Event *event, int32_t index, int32_t n_alternatives);
json_t *describe_position(const Event *event, int32_t n_tokens, int32_t n_alternatives);

/* openai.c, for chat.c too */

/* Writes a prefix and random letters. */
QuernStatus make_id(char id[ID_SIZE], const char *prefix, int n_letters, QuernError *err);

/* Names the task's replies. */
QuernStatus openai_begin(Task *t, const char *prefix, const char *object, QuernError *err);

/* The tokens of an event, less one that ends the text. */
int32_t openai_shown_tokens(const Event *event);

json_t *openai_finish_reason(const Event *event);
json_t *openai_reply(Task *t, json_t *choices);
QuernStatus openai_send(Task *t, json_t *choice, const Event *event, QuernError *err);
QuernStatus openai_end_stream(Task *t, QuernError *err);
