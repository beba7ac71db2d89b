/* Dividing a text into passages, each of which has at most so many tokens when it is tokenized
 * alone. docs/tokenizers.md has the rules. */
#pragma once

#include "tokenizer/encode.h"

typedef struct PassageLimits {
    size_t max_tokens; /* with those that the encoder adds around a text */
    size_t overlap;    /* the most tokens to repeat of the passage before, without those */
} PassageLimits;

typedef struct Passage {
    size_t start, end;
    size_t n_tokens;
} Passage;

/* Set the first group and zero the rest. The text should be valid UTF-8. */
typedef struct Divider {
    Encoder *encoder;
    Text text;
    PassageLimits limits;
    size_t covered; /* the end of the latest passage; at first, of an overlap with earlier text */

    size_t start; /* of the next passage */
    double bytes_per_token;

    /* A survey is a stretch that was tokenized at once, for the tallies at its cuts. */
    Buffer tallies;
    size_t survey_start, survey_end, next_survey; /* none starts before the last */
    size_t first_tally;                           /* that may lie in the next passage */
} Divider;

void qn_divider_free(Divider *divider);

/* Call it until `covered` is the size of the text. It gives QUERN_ERR_FULL if even the next
 * character has too many tokens, and then leaves that count in the passage. */
QuernStatus qn_next_passage(Divider *divider, Passage *passage, QuernError *err);

/* For a text too long to hold, of which this is the start: finds a good late place for a passage to
 * end, and where the one after it starts. The two sides can then be divided apart. A passage that
 * would start at `next_start` or later belongs to the second. */
QuernStatus qn_find_seam(const Divider *divider, size_t *seam, size_t *next_start, QuernError *err);
