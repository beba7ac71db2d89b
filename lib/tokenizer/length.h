/* Telling that a text has too many tokens without finding them, which for one enormous word takes
 * some 40 bytes of memory for each of its own. */
#pragma once

#include "tokenizer/encode.h"

/* Gives a number that the text's tokens are sure to reach. It is 0, at no cost, for a text that is
 * cheap to tokenize or has at most `limit` bytes, and the count may stop once it is past `limit`.
 */
QuernStatus qn_least_tokens(const QuernVocab *vocab, Text text, unsigned flags, size_t limit,
                            size_t *least, QuernError *err);

/* The same, by the rules of an encoder that has no cache. */
QuernStatus qn_encoder_least(const Encoder *encoder, Text text, size_t limit, size_t *least,
                             QuernError *err);
