/* What quern-tokenize was asked to do, and the parts that do it. */
#pragma once

#include "base/buffer.h"
#include "chat/chat.h"
#include "cli/report.h"
#include "common/input.h"
#include "tokenizer/passages.h"
#include "tokenizer/tokens.h"

typedef enum Layout {
    LAYOUT_PIECES,
    LAYOUT_IDS,
    LAYOUT_JSON,
    LAYOUT_BINARY,
    LAYOUT_COLOR,
    LAYOUT_COUNT,
    LAYOUT_CHUNKS,
} Layout;

typedef struct TokenizeJob {
    const QuernVocab *vocab;
    const char *prompt; /* or else the files */
    const char *const *files;
    size_t n_files;
    bool named;        /* the files were named, so results say which is which */
    size_t total_size; /* of the input, or 0 if that is not known */
    int threads;
    unsigned flags; /* for the encoder */
    Layout layout;
    int id_size;          /* for LAYOUT_BINARY */
    PassageLimits chunks; /* for LAYOUT_CHUNKS */
    const Chat *chat;     /* if set, each record is a conversation */
    bool lines, offsets, escape, show_count, append_eos, progress;
} TokenizeJob;

/* Each returns the exit status. */
int encode_inputs(const TokenizeJob *job);
int decode_inputs(const TokenizeJob *job);

/* Writes records, each of which is a whole input or one line. */
typedef struct Printer {
    const TokenizeJob *job;
    _Atomic uint64_t *numerals; /* each id as text; 0 until it is first printed */
    bool colors;
    int count_width;
} Printer;

QuernStatus printer_init(Printer *printer, const TokenizeJob *job, QuernError *err);
void printer_free(Printer *printer);

/* `name` is NULL for text that has none. */
void print_opening(const Printer *printer, Buffer *out, const char *name);
void print_closing(const Printer *printer, Buffer *out, const char *name, uint64_t count);

/* The tokens' ranges count from `offset`. Unless they are `first` in their record, they start with
 * separator_size() bytes. */
void print_tokens(const Printer *printer, Buffer *out, Encoded tokens, size_t offset, bool first);
size_t separator_size(const Printer *printer);

void print_total(const Printer *printer, Buffer *out, uint64_t count);

/* What the layouts are made of. Numbers are right-aligned. */
static inline void put(Buffer *out, const char *text) {
    buffer_add(out, text, strlen(text));
}
void put_number(Buffer *out, uint64_t number, int width);
void put_json_name(Buffer *out, const char *name);

/* Divides the inputs into parts that can be tokenized apart. */
typedef struct Reader {
    const TokenizeJob *job;
    size_t part_size; /* a power of two; a part grows if there is no place to end it */
    TextInput input;
    size_t next_file;
    const char *name;
    Buffer held;       /* read, but not yet handed out */
    size_t n_raw;      /* of those, the last bytes, which may start an escape */
    size_t offset;     /* of `held` in its record */
    size_t consumed;   /* for the progress bar */
    size_t n_repeated; /* for the next part */
    bool open, ended, in_record;
} Reader;

typedef struct Part {
    Chunk chunk;
    bool whole_lines;          /* each line of it is a record; otherwise it is some of one record */
    const char *name, *source; /* for results, where it may be NULL, and for messages */
    size_t offset;
    /* Chunks overlap, and so do their parts: its first bytes were in the part before, and the next
     * part starts at `next_start`. */
    size_t n_repeated, next_start;
    bool opens_input;
    bool skipped; /* its input failed, but the others can go on */
} Part;

/* Reads the next part into `text`. A failure is a part too, so that it is reported in turn. */
QuernStatus read_part(Reader *reader, Encoder *encoder, Buffer *text, Part *part, bool *found,
                      QuernError *err);
void reader_free(Reader *reader);

/* Cuts a part into chunks. */
typedef struct Chunker {
    const Part *part;
    Divider divider;
    Buffer opening; /* of each line */
    bool done;
} Chunker;

void chunker_init(Chunker *chunker, const Printer *printer, Encoder *encoder, const Part *part);
void chunker_free(Chunker *chunker);

/* Adds whole lines to `out` until the part is done, or `out` has `enough` bytes. */
QuernStatus chunker_print(Chunker *chunker, Buffer *out, size_t enough, QuernError *err);

/* Takes a conversation in JSON, or else any text as a user's message. */
QuernStatus encode_chat(const Chat *chat, Text text, ChatPrompt *prompt, QuernError *err);
bool is_blank(Text text);

/* Replaces \n, \xHH and the like in place, and returns the new size. */
size_t unescape(uint8_t *text, size_t size);
