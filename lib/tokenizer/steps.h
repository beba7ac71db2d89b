/* A tokenizer is a list of steps. Each takes a slice of text and passes on what it makes of it:
 * normalizers one rewritten slice, splitters many. The last step, the model, emits ids. */
#pragma once

#include "base/buffer.h"
#include "tokenizer/regex.h"
#include "tokenizer/tokens.h"
#include "tokenizer/unicode.h"

enum { MAX_STEPS = 48 };

typedef struct Encoder Encoder;
typedef struct TextStep TextStep;
typedef struct AddedSet AddedSet;

typedef enum SliceFlags {
    SLICE_BEGINS = 1, /* it does not continue an earlier slice */
    SLICE_FIRST = 2,  /* its first byte stems from the first byte of the whole text */
    SLICE_TEXT_START = SLICE_BEGINS | SLICE_FIRST,
} SliceFlags;

/* Never empty when it reaches a step. */
typedef struct Slice {
    const uint8_t *data;
    size_t size;
    const Range *sources; /* what each byte was made from, or NULL if it is the input itself */
    size_t offset;        /* in the input, in that case */
    unsigned flags;
} Slice;

typedef void StepRun(Encoder *e, const TextStep *step, const Slice *slice);

/* Finds the first match at or after `from`, which is inside the text. */
typedef bool Finder(Encoder *e, const TextStep *step, Text text, size_t from, Range *match);

/* Writes what a character becomes, and returns how many characters that is. */
typedef int CharMap(int32_t code, int32_t out[3]);

/* What a splitter does with its matches. */
typedef enum Behavior { ISOLATE, REMOVE, JOIN_PREVIOUS, JOIN_NEXT, JOIN_ALIKE } Behavior;

/* Each kind of step reads its own. */
enum { FORM_COMPOSE = 1, FORM_COMPATIBLE = 2 };
enum { STRIP_LEFT = 1, STRIP_RIGHT = 2 };
enum { PREFIX_IF_ABSENT = 1, PREFIX_IF_FIRST = 2, PREFIX_UNLESS_BLANK = 4 };
enum { CHARSMAP_BY_GRAPHEME = 1 };
enum { SPLIT_INVERT = 1, SCAN_THREE_DIGITS = 2, SCAN_MARKS = 4, SCAN_LONG_S = 8 };

struct TextStep {
    StepRun *run;
    unsigned options;
    Finder *find;
    Behavior behavior;
    int pattern; /* a PatternId, if it splits by a known pattern */
    Text text;   /* what to find or to prefix, or the character map */
    Text with;   /* a replacement */
    Regex *regex;
    CharTest *test;
    CharMap *map;
    const AddedSet *added;
};

/* Normalizers */
StepRun qn_step_form, qn_step_map, qn_step_strip, qn_step_squeeze, qn_step_prefix, qn_step_replace;
StepRun qn_step_charsmap, qn_step_spell_bytes;
CharMap qn_map_lower, qn_map_strip_marks, qn_map_nmt, qn_map_pad_chinese;
CharMap qn_map_bert_clean, qn_map_bert_accents;
CharMap qn_map_ggml_clean, qn_map_ggml_accents, qn_map_ggml_lower;

QuernStatus qn_charsmap_check(Text charsmap, QuernError *err);

/* Whether spaces and visible ASCII characters come through as they are. */
bool qn_charsmap_keeps_ascii(Text charsmap);

/* Splitters */
StepRun qn_step_added, qn_step_units, qn_step_split, qn_step_unjoined;
Finder qn_find_text, qn_find_char, qn_find_regex, qn_scan_gpt2, qn_scan_llama3;

/* Calls `visit` for the matches of a step's finder and the gaps between them, in order. */
typedef void MatchVisitor(void *arg, Range range, bool is_match);
void qn_each_match(Encoder *e, const TextStep *step, const Slice *slice, MatchVisitor *visit,
                   void *arg);

/* Models */
StepRun qn_step_model;
typedef void ModelRun(Encoder *e, const Slice *piece);
ModelRun qn_bpe, qn_wordpiece, qn_unigram, qn_rwkv;

typedef struct StepScratch {
    Buffer text, sources, other;
} StepScratch;

struct Encoder {
    const QuernVocab *vocab;
    struct WordCache *cache;
    bool add_special, parse_special, wants_ranges;
    bool pieces_only;    /* emit a NO_TOKEN for each piece, in the place of its ids */
    bool batching;       /* new words of this text wait in `batch` */
    size_t unit_size;    /* of the unit that is on its way into the cache; else SIZE_MAX */
    size_t n_cached;     /* entries made, and not yet reported to the cache */
    Buffer ids, ranges;  /* the result */
    const char *trouble; /* why the text could not be tokenized, other than for lack of memory */
    /* If set, a token is cut out of the input only where no byte's origin exceeds the tolerance of
     * its id. That needs `wants_ranges`. */
    const uint8_t *origins, *tolerances;
    Buffer *tallies; /* if set, it gets a IdTally for the cuts in `tallied` */
    Text tallied;
    RegexScratch *regex;
    struct MergeMemo *memos; /* for BPE by scores */
    struct Batch *batch;     /* for BPE from bytes, with a cache; its words leave gaps in `ids` */
    Buffer waiting;          /* what goes into the cache once the batch is merged */
    uint16_t waiting_numbers[1024]; /* by hash, an entry of that, from 1; or 0 */
    StepScratch scratch[MAX_STEPS];
    StepScratch model;
};

StepScratch *qn_step_scratch(Encoder *e, const TextStep *step);

/* Merges the words that wait in the batch, after which `ids` is whole. */
void qn_encoder_settle(Encoder *e);

/* Whether the steps that have run did so without failing. */
QuernStatus qn_encoder_outcome(const Encoder *e, QuernError *err);

static inline Text slice_text(const Slice *slice) {
    return text_at(slice->data, slice->size);
}

/* The part of the input that some bytes of a slice stem from. */
static inline Range slice_source(const Slice *slice, size_t start, size_t end) {
    if (!slice->sources) return (Range){slice->offset + start, slice->offset + end};
    if (start < end) return (Range){slice->sources[start].start, slice->sources[end - 1].end};
    const size_t at =
        start < slice->size ? slice->sources[start].start : slice->sources[end - 1].end;
    return (Range){at, at};
}

static inline bool encoder_allows(const Encoder *e, int32_t id, Range source) {
    for (size_t at = source.start; e->origins && at < source.end; at++)
        if (e->origins[at] > e->tolerances[id]) return false;
    return true;
}

static inline Slice slice_part(const Slice *slice, size_t start, size_t end) {
    return (Slice){slice->data + start, end - start, slice->sources ? slice->sources + start : NULL,
                   slice->offset + start, start ? SLICE_BEGINS : slice->flags};
}

static inline void pass_on(Encoder *e, const TextStep *step, const Slice *slice) {
    if (slice->size) step[1].run(e, step + 1, slice);
}

static inline void emit(Encoder *e, int32_t id, const Slice *slice, size_t start, size_t end) {
    buffer_add(&e->ids, &id, sizeof(id));
    if (!e->wants_ranges) return;
    const Range range = slice_source(slice, start, end);
    buffer_add(&e->ranges, &range, sizeof(range));
}

/* Emits text that no token spells: as bytes, as the unknown token, or not at all. */
void qn_emit_unknown(Encoder *e, const Slice *slice, size_t start, size_t end, bool *after_unknown);

/* Builds a normalizer's result from left to right. What is not replaced is kept. */
typedef struct Rewriter {
    Encoder *e;
    const TextStep *step;
    const Slice *slice;
    StepScratch *out;
    size_t done; /* bytes of the slice that have been dealt with */
    unsigned flags;
    bool changed;
} Rewriter;

Rewriter qn_rewrite_begin(Encoder *e, const TextStep *step, const Slice *slice);
void qn_rewrite(Rewriter *r, size_t start, size_t end, Text with);
void qn_rewrite_codes(Rewriter *r, size_t start, size_t end, const int32_t *codes, size_t count);

/* Passes the result on. */
void qn_rewrite_end(Rewriter *r);
