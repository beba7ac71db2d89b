/* The stage that llama.cpp's clients ask for as "infill". A wrong suggestion in an editor is worse
 * than a short one, so it ends the text wherever the model is unsure. */
#include "base/math.h"

#include <assert.h>

#include "sample/candidates.h"
#include "tokenizer/tokens.h"

/* Every pair is compared. The stage is meant to follow top-k, which leaves fewer. */
enum { MAX_CHOICES = 128 };

static const double END_WEIGHT = 3, LEAST_SHARE = 0.2;

typedef struct Choice {
    Text text;
    double share; /* 0 once it is out */
    bool ends;
} Choice;

/* "hel" and "hello" agree on what comes next, so the likelier takes the share of both. */
static void merge_prefixes(Choice *choices, int32_t n) {
    for (Choice *a = choices; a < choices + n; a++)
        for (Choice *b = choices; b < choices + n && a->share > 0 && a->text.size; b++) {
            if (a == b || b->share == 0 || !text_starts(b->text, a->text)) continue;
            Choice *winner = b->share > a->share ? b : a, *loser = winner == a ? b : a;
            winner->share += loser->share;
            loser->share = 0;
        }
}

/* Drops text whose share of what is left is under `least`, and counts the text that stays. */
static int32_t drop_text(Choice *choices, int32_t n, double least) {
    double total = 0;
    int32_t n_texts = 0;
    for (int32_t i = 0; i < n; i++) total += choices[i].share;
    for (Choice *c = choices; c < choices + n; c++) {
        if (c->ends) continue;
        if (c->share < least * total) c->share = 0;
        n_texts += c->share > 0;
    }
    return n_texts;
}

int32_t qn_infill_stage(Candidate *list, int32_t n, const QuernVocab *vocab, int32_t end) {
    assert(n > 0);
    sort_best_first(list, n);
    n = MIN(n, MAX_CHOICES);
    Choice choices[MAX_CHOICES];
    double text_share = 0, end_share = 0;
    for (int32_t i = n; i-- > 0;) {
        Choice *c = &choices[i];
        *c = (Choice){.share = qn_exp(list[i].logit - (double)list[0].logit),
                      .ends = quern_token_ends_text(vocab, list[i].id)};
        if (c->ends)
            end = list[i].id;
        else
            c->text.data = quern_token_text(vocab, list[i].id, &c->text.size);
        if (c->ends)
            end_share += c->share;
        else
            text_share += c->share;
    }

    merge_prefixes(choices, n);
    const bool ends = END_WEIGHT * end_share * n > text_share;
    const int32_t n_texts = ends ? 0 : drop_text(choices, n, LEAST_SHARE);
    if (!n_texts) {
        if (end >= 0) list[0].id = end;
        return 1;
    }
    drop_text(choices, n, 1.0 / (n_texts + 1));

    int32_t n_kept = 0;
    for (int32_t i = 0; i < n; i++)
        if (choices[i].share > 0)
            list[n_kept++] = (Candidate){(float)qn_log(choices[i].share), list[i].id};
    sort_best_first(list, n_kept);
    return n_kept;
}
