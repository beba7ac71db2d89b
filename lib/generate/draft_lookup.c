/* Guesses by finding the longest suffix of the text somewhere else, in the text itself or in a
 * corpus, and taking the token that followed it there. */
#include <stdlib.h>

#include "base/math.h"
#include "generate/drafter.h"

/* Places are chained, latest first, by a hash of the tokens before them. Long keys find a long
 * match among countless short ones, so no search needs to follow a chain far. */
static const int KEY_LENGTHS[] = {8, 3, 1};
enum { N_CHAINS = COUNT(KEY_LENGTHS), MAX_VISITS = 64, MAX_MATCH = 32 };

typedef struct Index {
    int32_t *heads, *links; /* N_CHAINS to an entry; 0 ends a chain, as no key ends at place 0 */
    uint64_t mask;
    int32_t capacity, n_places;
} Index;

static void index_free(Index *index) {
    free(index->heads);
    free(index->links);
    *index = (Index){0};
}

static QuernStatus index_init(Index *index, int32_t capacity, QuernError *err) {
    size_t n_heads = 256;
    while (n_heads < (size_t)capacity / 2) n_heads *= 2;
    index->heads = calloc(n_heads, N_CHAINS * sizeof(int32_t));
    index->links = calloc(MAX(capacity, 1), N_CHAINS * sizeof(int32_t));
    if (!index->heads || !index->links) return FAIL_MEMORY(err);
    index->mask = n_heads - 1;
    index->capacity = capacity;
    return QUERN_OK;
}

static int32_t *head_of(const Index *index, int chain, const int32_t *end) {
    uint64_t key = 0;
    for (int i = 1; i <= KEY_LENGTHS[chain]; i++) key = key * 0x100000001b3 + (uint32_t)end[-i];
    return &index->heads[(hash64(key) & index->mask) * N_CHAINS + chain];
}

static void index_extend(Index *index, const int32_t *tokens, int32_t n_tokens) {
    for (; index->n_places < MIN(n_tokens, index->capacity); index->n_places++) {
        const int32_t place = index->n_places;
        for (int chain = 0; chain < N_CHAINS; chain++) {
            if (place < KEY_LENGTHS[chain]) continue;
            int32_t *head = head_of(index, chain, tokens + place);
            index->links[(size_t)place * N_CHAINS + chain] = *head;
            *head = place;
        }
    }
}

typedef struct Match {
    int32_t token;
    int length;
    bool disputed; /* another match as long goes on differently */
} Match;

static Match follow_chain(const Index *index, int chain, const int32_t *source, const int32_t *text,
                          int32_t n_text) {
    Match best = {.token = -1};
    int32_t place = *head_of(index, chain, text + n_text);
    for (int visits = 0; place && visits < MAX_VISITS; visits++) {
        const int most = MIN(MAX_MATCH, MIN(place, n_text));
        int length = 0;
        while (length < most && source[place - 1 - length] == text[n_text - 1 - length]) length++;
        if (length > best.length) best = (Match){source[place], length, false};
        if (length == best.length && source[place] != best.token) best.disputed = true;
        place = index->links[(size_t)place * N_CHAINS + chain];
    }
    return best;
}

/* The shortest match of each grade. Disputed matches have the upper half of the grades. */
static const int GRADE_LENGTHS[GRADES / 2] = {1, 2, 3, 4, 6, 9, 16, MAX_MATCH};

static const float TEXT_PRIORS[GRADES] = {0.25f, 0.45f, 0.6f, 0.7f, 0.82f, 0.92f, 0.97f, 0.995f,
                                          0.12f, 0.25f, 0.3f, 0.4f, 0.4f,  0.45f, 0.45f, 0.5f};
static const float CORPUS_PRIORS[GRADES] = {0.1f,  0.2f, 0.3f, 0.45f, 0.65f, 0.8f, 0.92f, 0.98f,
                                            0.05f, 0.1f, 0.2f, 0.25f, 0.3f,  0.4f, 0.45f, 0.5f};

static Guess search(const Index *index, const int32_t *source, const int32_t *text,
                    int32_t n_text) {
    for (int chain = 0; chain < N_CHAINS; chain++) {
        if (n_text < KEY_LENGTHS[chain]) continue;
        const Match match = follow_chain(index, chain, source, text, n_text);
        if (match.length < KEY_LENGTHS[chain]) continue;
        int grade = GRADES / 2 - 1;
        while (match.length < GRADE_LENGTHS[grade]) grade--;
        return (Guess){.token = match.token, .grade = grade + match.disputed * GRADES / 2};
    }
    return (Guess){.token = -1};
}

typedef struct Lookup {
    Drafter base;
    const int32_t *corpus;
    int n_indexes;
    Index indexes[]; /* one for each sequence, or the corpus's */
} Lookup;

static QuernStatus start_text(Drafter *drafter, const Turn *turn, QuernError *err) {
    Index *index = &((Lookup *)drafter)->indexes[turn->seq];
    index_free(index);
    TRY(index_init(index, turn->max_tokens, err));
    index_extend(index, turn->tokens, turn->n_tokens);
    return QUERN_OK;
}

static QuernStatus guess_from_text(Drafter *drafter, const Turn *turn, int depth, Guess *guess,
                                   QuernError *err) {
    (void)err;
    Index *index = &((Lookup *)drafter)->indexes[turn->seq];
    index_extend(index, turn->tokens, turn->n_tokens);
    *guess = search(index, turn->tokens, turn->tokens, turn->n_tokens + depth);
    return QUERN_OK;
}

static QuernStatus guess_from_corpus(Drafter *drafter, const Turn *turn, int depth, Guess *guess,
                                     QuernError *err) {
    (void)err;
    const Lookup *lookup = (Lookup *)drafter;
    *guess = search(lookup->indexes, lookup->corpus, turn->tokens, turn->n_tokens + depth);
    return QUERN_OK;
}

static void lookup_free(Drafter *drafter) {
    Lookup *lookup = (Lookup *)drafter;
    for (int i = 0; i < lookup->n_indexes; i++) index_free(&lookup->indexes[i]);
    free(lookup);
}

static Lookup *lookup_new(Drafter **out, Drafter base, int n_indexes) {
    Lookup *lookup = calloc(1, sizeof(*lookup) + n_indexes * sizeof(Index));
    if (!lookup) return NULL;
    lookup->base = base;
    lookup->base.free = lookup_free;
    lookup->n_indexes = n_indexes;
    *out = &lookup->base;
    return lookup;
}

QuernStatus qn_lookup_drafter(Drafter **out, int n_sequences, QuernError *err) {
    const Drafter base = {.priors = TEXT_PRIORS, .start = start_text, .guess = guess_from_text};
    return lookup_new(out, base, n_sequences) ? QUERN_OK : FAIL_MEMORY(err);
}

QuernStatus qn_corpus_drafter(Drafter **out, const int32_t *tokens, int32_t n_tokens,
                              QuernError *err) {
    Lookup *lookup =
        lookup_new(out, (Drafter){.priors = CORPUS_PRIORS, .guess = guess_from_corpus}, 1);
    if (!lookup) return FAIL_MEMORY(err);
    lookup->corpus = tokens;
    TRY(index_init(lookup->indexes, n_tokens, err));
    index_extend(lookup->indexes, tokens, n_tokens);
    return QUERN_OK;
}
