/* Finding a token by its spelling. */
#pragma once

#include "format/gguf.h"

enum { NO_TOKEN = -1, TOKEN_BITS = 21, MAX_TOKENS = (1 << TOKEN_BITS) - 1 };

/* GGUF's numbering. */
typedef enum TokenType {
    TOKEN_NORMAL = 1,
    TOKEN_UNKNOWN,
    TOKEN_CONTROL,
    TOKEN_USER,
    TOKEN_UNUSED,
    TOKEN_BYTE,
} TokenType;

uint64_t qn_hash_text(Text text);

typedef struct TokenIndex {
    const Text *spellings;
    uint32_t *slots; /* some bits of the hash above the id plus one; 0 if free */
    size_t mask;
} TokenIndex;

/* Makes room for `count` tokens, and adds none. Release `slots` with free(). */
QuernStatus qn_index_init(TokenIndex *index, const Text *spellings, size_t count, QuernError *err);

/* Adds a token unless its spelling is there already, and returns the one that has the spelling. */
int32_t qn_index_add(TokenIndex *index, int32_t id);

int32_t qn_index_find(const TokenIndex *index, Text spelling);

/* The byte that a spelling such as <0x0A> stands for, or -1. */
int qn_spelled_byte(Text spelling);
