/* The inputs of speculation, for the tools that run it. */
#pragma once

#include "base/file.h"
#include "common/flags.h"
#include "common/input.h"
#include "generate/speculate.h"

/* The draft model and the bounds on a draft, for quern-speculative and quern-server. */
extern const Option draft_options[];

/* The kinds of drafter that --spec-type names. */
enum { DRAFT_LOOKUP = 1, DRAFT_MODEL = 2, DRAFT_HEAD = 4, DRAFT_NONE = 8 };

typedef struct DraftFlags {
    const char *path, *repo;
    unsigned kinds; /* 0 without that flag */
    int32_t least, most;
    const char *device, *key_type, *value_type;
    int32_t gpu_layers, threads, batch_threads, length;
} DraftFlags;

extern DraftFlags draft_flags;

/* Returns an exit status. */
int check_draft_usage(void);

/* Whether drafts are on, and --spec-type has this kind or was not given. */
bool may_draft(unsigned kind);

/* Downloads what -hfd names, and sets *path to that or to what -md names. The caller frees
 * *fetched. Returns an exit status. */
int find_draft(const char **path, char **fetched);

/* Has the target load the prediction head that is to draft, if any: the one at `path`, its own, or
 * the one beside it on the hub. Where `path` is a draft model instead, that goes to *draft, which
 * is to be closed even after a failure. `path` and `vocab` may be NULL. */
QuernStatus open_drafter(struct Source **target, const char *path, const QuernVocab *vocab,
                         struct Source **draft, QuernError *err);

/* The target's parameters, but for those that the draft model has flags of its own for. */
QuernContextParams draft_context(QuernContextParams target);

/* Takes the source, as load_model() does. `context` is the target's. */
QuernStatus load_draft_model(QuernModel **model, struct Source *source,
                             const QuernContextParams *context, QuernError *err);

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
