/* From a file of plain text or JSON lines to texts with their targets. */
#pragma once

#include "chat/chat.h"
#include "train/dataset.h"

enum {
    MAX_DATA_BYTES = 1 << 30,
    MAX_LINE_BYTES = 16 << 20,
    MAX_MESSAGES = 1024,
    MAX_EXAMPLE_TOKENS = 1 << 16,
};

enum { FORMAT_AUTO, FORMAT_TEXT, FORMAT_JSONL };
enum { OVERLONG_REFUSE, OVERLONG_SKIP, OVERLONG_TRUNCATE, OVERLONG_SPLIT };

/* What one file came to. */
typedef struct DataTally {
    bool is_plain;
    size_t n_overlong, longest;
    size_t first_overlong, its_length; /* a line */
    size_t n_conversations, n_lost_reasoning;
} DataTally;

typedef struct DataReader {
    const QuernVocab *vocab;
    int32_t vocab_size; /* the model's */
    int32_t format, overlong;
    int32_t window, max_length; /* for plain text, and for an example */
    bool parses_special;

    bool chats; /* a prompt is a user's message */
    const char *system;
    json_t *variables;
    Chat *chat; /* if NULL, the model's own is opened on first use; the caller closes it */

    DataTally tally;
} DataReader;

/* Adds a file's examples to one side of the data. It may change `contents`. A failure names the
 * file and the line. */
QuernStatus read_examples(DataReader *reader, Dataset *data, bool held_out, const char *name,
                          char *contents, size_t size, QuernError *err);

/* Jansson may take a lack of memory for bad syntax; see qn_json_guard_memory(). */
static inline bool json_ran_out(void) {
    json_auto_t *trial = json_object();
    return !trial;
}

/* The rest is for data.c and turns.c. */

#define BAD_DATA(err, ...) FAIL(err, QUERN_ERR_FORMAT, __VA_ARGS__)

typedef struct Ids {
    const int32_t *at;
    size_t count;
} Ids;

static inline Ids ids_in(const Buffer *buffer) {
    return (Ids){(const int32_t *)buffer->data, BUFFER_COUNT(*buffer, int32_t)};
}

/* How many ids they start with alike, targets or not. */
size_t shared_start(Ids a, Ids b);

/* Appends those from `first` on, with `mark` added to each. */
void append_ids(Buffer *tokens, Ids ids, size_t first, int32_t mark);

/* Appends as targets the tokens of a text that follows another, so with no space put before it. */
QuernStatus append_sequel(Buffer *tokens, const QuernVocab *vocab, Text text, unsigned flags,
                          QuernError *err);

/* Adds texts in which the assistant's turns from `first_taught` on are the targets. */
QuernStatus read_conversation(DataReader *reader, Dataset *texts, const json_t *line,
                              const json_t *messages, size_t first_taught, QuernError *err);
