/* The inputs of speculation, for the tools that run it. */
#pragma once

#include "base/file.h"
#include "common/input.h"
#include "generate/speculate.h"

/* Refuses a draft model that lacks the target's vocabulary. */
QuernStatus check_draft_model(const char *path, const QuernVocab *target, QuernError *err);

/* A text to look up continuations in. */
typedef struct DraftCorpus {
    char *text;
    size_t size;
    FileId id;
    int32_t *tokens;
    int32_t n_tokens;
} DraftCorpus;

/* Takes a zeroed corpus, which is to be freed even after a failure. */
QuernStatus draft_corpus_read(DraftCorpus *corpus, const char *path, QuernError *err);
QuernStatus draft_corpus_tokenize(DraftCorpus *corpus, const QuernVocab *vocab, QuernError *err);
void draft_corpus_free(DraftCorpus *corpus);
