/* A search narrows down how much text fits, and counts tokens only at boundaries that could end the
 * passage. Counts add up across the tokenizer's cuts, so most text is tokenized once: in a survey
 * of many passages, or else by the first count that passes it. The last count is always that of the
 * passage itself, so nothing relies on more text having more tokens, which is only nearly so. */
#include "tokenizer/passages.h"

#include <stdlib.h>

#include "tokenizer/boundaries.h"
#include "tokenizer/unicode.h"

enum {
    MAX_MARKS = 32,
    WORTH_A_MARK = 96, /* bytes */
    CUT_SEARCH = 256,  /* bytes */
    JOIN_SLACK = 2,    /* tokens that two texts may lose when they are joined */
    MAX_GUESSES = 6,   /* before the search bisects */
};

/* Surveys pay where passages are short and cuts are close together. */
enum {
    SURVEY_BYTES = 64 << 10,
    MAX_SURVEYED_TOKENS = 1024,
    SAMPLE_BYTES = 256, /* must have a cut in every CUT_SPACING */
    CUT_SPACING = 16,
    MAX_TALLY_TRIALS = 16,
};

#define USUAL_BYTES_PER_TOKEN 4.0

/* The tokens up to a place. */
typedef struct Count {
    size_t at, n_tokens;
} Count;

/* The count at a cut, which holds for any text that goes on at least to `reach`. */
typedef struct Mark {
    Count count;
    size_t reach;
} Mark;

typedef struct Search {
    Encoder *encoder;
    Text text;    /* from the start of the passage */
    size_t fresh; /* where its overlap ends */
    size_t max_tokens;
    Count fits, too_long; /* `fits` is a true count only beyond `fresh` */

    /* If a survey covers the passage: the tallies from its first cut on, and the count there. */
    const Divider *divider;
    const IdTally *tallies, *tallies_end;
    Count head;

    Mark marks[MAX_MARKS];
    int n_marks;
} Search;

static QuernStatus count_chunk(Encoder *encoder, Text text, size_t start, size_t end, bool first,
                               bool last, size_t *count, QuernError *err) {
    Encoded tokens;
    TRY(qn_encode(encoder, (Chunk){{text.data + start, end - start}, first, last}, &tokens, err));
    *count = tokens.count;
    return QUERN_OK;
}

/* Surveys */

static bool has_many_cuts(const Divider *d) {
    size_t n_cuts = 0;
    const size_t end = MIN(d->start + SAMPLE_BYTES, d->text.size);
    for (size_t at = d->start; at < end; at++) n_cuts += qn_can_cut(d->encoder, d->text, at);
    return n_cuts >= SAMPLE_BYTES / CUT_SPACING;
}

/* The first of some tallies that lies beyond a place or a count. */
static const IdTally *first_beyond(const IdTally *first, const IdTally *end, size_t at,
                                   size_t n_ids) {
    for (size_t count = end - first; count;) {
        const size_t half = count / 2;
        const bool is_beyond = (first[half].at > at) | (first[half].n_ids > n_ids);
        first += is_beyond ? 0 : count - half;
        count = half;
    }
    return first;
}

static bool is_usable(const Divider *d, const IdTally *tally) {
    const size_t at = d->survey_start + tally->at;
    return at + 1 < d->survey_end && qn_can_cut(d->encoder, d->text, at);
}

/* Where a tally lies in the passage, and the passage's tokens up to there. */
static Count count_at(const Search *s, const IdTally *tally) {
    return (Count){s->head.at + (tally->at - s->tallies->at),
                   s->head.n_tokens + (tally->n_ids - s->tallies->n_ids)};
}

/* Gives a search the survey's tallies, if they reach beyond the passage, and then sets `too_long`.
 */
static QuernStatus use_survey(Search *s, Divider *d, QuernError *err) {
    if (!d->tallies.size || d->start < d->survey_start) return QUERN_OK;
    const IdTally *all = (const IdTally *)d->tallies.data,
                  *end = all + BUFFER_COUNT(d->tallies, IdTally);
    const IdTally *first = all + d->first_tally;
    /* A tally is nearly always a token at least, so these are enough. */
    const size_t ample = 2 * s->max_tokens + MAX_TALLY_TRIALS;
    const size_t start = d->start - d->survey_start;
    while (first + ample < end && first[ample].at <= start) first += ample;
    first = first_beyond(first, first + MIN(ample, (size_t)(end - first)), start + 1, SIZE_MAX);
    while (first < end && first->at <= start + 1) first++;
    d->first_tally = first - all;
    end = first + MIN(ample, (size_t)(end - first));
    while (first < end && !is_usable(d, first)) first++;
    if (first == end || end[-1].n_ids - first->n_ids <= s->max_tokens) return QUERN_OK;

    s->head.at = first->at - start;
    TRY(count_chunk(s->encoder, s->text, 0, s->head.at, true, false, &s->head.n_tokens, err));
    if (s->head.n_tokens >= s->max_tokens) return QUERN_OK;
    const size_t most = first->n_ids + (s->max_tokens - s->head.n_tokens);
    const IdTally *beyond = first_beyond(first, end, SIZE_MAX, most);
    s->tallies = first;
    s->tallies_end = beyond;
    const Count too_long = count_at(s, beyond);
    if (too_long.at > s->fresh) s->too_long = too_long;
    return QUERN_OK;
}

static QuernStatus consult_survey(Search *s, Divider *d, QuernError *err) {
    if (s->max_tokens > MAX_SURVEYED_TOKENS) return QUERN_OK;
    TRY(use_survey(s, d, err));
    if (s->tallies || d->start < d->next_survey) return QUERN_OK;
    d->next_survey = d->start + SURVEY_BYTES / 8;
    if (!has_many_cuts(d)) return QUERN_OK;
    const Text stretch = {s->text.data, MIN(s->text.size, SURVEY_BYTES)};
    d->next_survey = stretch.size < s->text.size ? d->start + SURVEY_BYTES / 2 : SIZE_MAX;
    d->survey_start = d->start;
    d->survey_end = d->start + stretch.size;
    d->first_tally = 0;
    TRY(qn_tally(d->encoder, stretch, &d->tallies, err));
    return use_survey(s, d, err);
}

/* The count at a late cut that has two bytes before `end`, or else at the start. */
static Count last_tally(const Search *s, size_t end) {
    if (!s->tallies || end < s->head.at + 2) return (Count){0};
    const size_t latest = s->tallies->at + (end - 2 - s->head.at);
    const IdTally *tally = first_beyond(s->tallies, s->tallies_end, latest, SIZE_MAX) - 1;
    while (tally > s->tallies && !is_usable(s->divider, tally)) tally--;
    return count_at(s, tally);
}

/* The search */

/* Moves `from` on to a cut shortly before `reach`, if there is one. */
static QuernStatus add_mark(Search *s, Count *from, size_t reach, QuernError *err) {
    if (reach < from->at + WORTH_A_MARK || s->n_marks == MAX_MARKS) return QUERN_OK;
    const Text stretch = {s->text.data + from->at, reach - from->at};
    const size_t cut = qn_cut_near_end(s->encoder, stretch, CUT_SEARCH);
    if (!cut) return QUERN_OK;
    size_t count;
    TRY(count_chunk(s->encoder, s->text, from->at, from->at + cut, !from->at, false, &count, err));
    *from = (Count){from->at + cut, from->n_tokens + count};
    s->marks[s->n_marks++] = (Mark){*from, reach};
    return QUERN_OK;
}

/* The tokens of the text up to `end`, alone. */
static QuernStatus count_to(Search *s, size_t end, Count *result, QuernError *err) {
    while (s->n_marks && s->marks[s->n_marks - 1].reach > end) s->n_marks--;
    Count from = last_tally(s, end);
    if (s->n_marks && s->marks[s->n_marks - 1].count.at > from.at)
        from = s->marks[s->n_marks - 1].count;
    /* The first mark is for the case that this is a little too long. */
    const size_t back = (end - from.at) / 6;
    if (back >= WORTH_A_MARK / 2) TRY(add_mark(s, &from, end - back, err));
    TRY(add_mark(s, &from, end, err));
    size_t count;
    TRY(count_chunk(s->encoder, s->text, from.at, end, !from.at, true, &count, err));
    *result = (Count){end, from.n_tokens + count};
    return QUERN_OK;
}

/* Sets `fits` or `too_long`. */
static QuernStatus try_end(Search *s, size_t end, QuernError *err) {
    Count count;
    TRY(count_to(s, end, &count, err));
    if (count.n_tokens <= s->max_tokens) {
        s->fits = count;
        return QUERN_OK;
    }
    s->too_long = count;
    if (end <= s->fits.at) s->fits = (Count){s->fresh, 0};
    return QUERN_OK;
}

/* Of the boundaries in (least, too_long), the one to count next: near `limit`, and beyond what is
 * known to fit if there is such a one. */
static size_t candidate(const Search *s, Boundary kind, size_t least, size_t limit) {
    const size_t known = MAX(s->fits.at, least);
    size_t at = qn_last_boundary(s->text, kind, known, limit);
    if (!at) at = qn_first_boundary(s->text, kind, MAX(known, limit), s->too_long.at - 1);
    return at ? at : qn_last_boundary(s->text, kind, least, known);
}

/* A boundary is near if it leaves at least half of what would fit. But any white space is better
 * than the inside of a word, and any grapheme's end than its inside. Kinds above `best` are known
 * to have none. */
static size_t best_candidate(const Search *s, size_t limit, Boundary *best) {
    /* Where there is no word's end to find, a passage that is nearly full is good enough. */
    const bool is_full =
        s->fits.at > s->fresh && s->fits.n_tokens >= s->max_tokens - s->max_tokens / 16;
    const size_t near = s->fresh + (limit - s->fresh) / 2;
    for (Boundary kind = *best; kind < N_BOUNDARIES; *best = ++kind) {
        if (kind > BOUNDARY_WORD && is_full &&
            qn_last_boundary(s->text, kind, s->fits.at - 1, s->fits.at))
            return s->fits.at;
        const bool anywhere = kind == BOUNDARY_SPACE || kind >= BOUNDARY_GRAPHEME;
        const size_t at = candidate(s, kind, anywhere ? s->fresh : near, limit);
        if (at) return at;
    }
    return 0;
}

/* Sets `too_long`, unless all the text fits. It only estimates, by counting each further stretch
 * alone. */
static QuernStatus overshoot(Search *s, double bytes_per_token, QuernError *err) {
    Count reached = s->fits;
    size_t limit = s->max_tokens + JOIN_SLACK;
    for (size_t factor = 1; reached.n_tokens <= limit; factor *= 2) {
        const double lacking = (double)(limit - reached.n_tokens);
        const size_t step = factor * (size_t)((1.125 * lacking + 3) * bytes_per_token + 1);
        if (reached.at + 2 * step >= s->text.size) return try_end(s, s->text.size, err);
        size_t end = reached.at + step, count;
        while (end < s->text.size && is_continuation(s->text.data[end])) end++;
        TRY(count_chunk(s->encoder, s->text, reached.at, end, false, false, &count, err));
        reached = (Count){end, reached.n_tokens + count};
        if (reached.n_tokens <= limit) limit += JOIN_SLACK;
    }
    s->too_long = reached;
    return QUERN_OK;
}

static size_t guess_limit(const Search *s, int n_guesses) {
    const Count low = s->fits, high = s->too_long;
    const double share = n_guesses >= MAX_GUESSES ? 0.5
                                                  : ((double)(s->max_tokens - low.n_tokens) + 0.5) /
                                                        (double)(high.n_tokens - low.n_tokens);
    return low.at + (size_t)(share * (double)(high.at - low.at));
}

/* Without a survey, the first count is at a likely end, a little short of the likely limit. */
static QuernStatus find_bounds(Search *s, double bytes_per_token, QuernError *err) {
    const size_t likely = (size_t)(0.97 * (double)s->max_tokens * bytes_per_token);
    if (likely >= s->text.size) {
        TRY(try_end(s, s->text.size, err));
    } else if (likely > s->fresh) {
        s->too_long.at = likely + 1;
        const size_t end = best_candidate(s, likely, &(Boundary){0});
        s->too_long.at = 0;
        if (end) TRY(try_end(s, end, err));
    }
    if (s->too_long.at || s->fits.at == s->text.size) return QUERN_OK;
    return overshoot(s, bytes_per_token, err);
}

/* Leaves the passage in `fits`, which stays at `fresh` if there is none. */
static QuernStatus find_end(Search *s, QuernError *err) {
    Boundary best = 0;
    size_t searched = 0; /* the limit for which better kinds were ruled out */
    for (int n_guesses = 0; s->fits.at < s->text.size; n_guesses++) {
        const size_t known = s->fits.at, limit = guess_limit(s, n_guesses);
        if (!n_guesses || limit < searched - searched / 32) {
            best = 0;
            searched = limit;
        }
        const size_t end = best_candidate(s, limit, &best);
        if (!end || end == known) break;
        TRY(try_end(s, end, err));
        if (s->fits.at == end && end < known) break;
    }
    return QUERN_OK;
}

/* The overlap */

static size_t best_start(Text text, size_t earliest) {
    size_t end = text.size; /* an overlap of white space alone is no use */
    while (end > earliest && (uint8_t)text.data[end - 1] <= ' ') end--;
    const size_t near = earliest + (text.size - earliest) / 2;
    for (Boundary kind = 0; kind <= BOUNDARY_GRAPHEME; kind++) {
        const size_t until = kind >= BOUNDARY_WORD ? end - 1 : MIN(near, end - 1);
        const size_t at = qn_first_boundary(text, kind, earliest - 1, until);
        if (at) return at;
    }
    return text.size;
}

/* Gives the size of the end of a passage that the next one repeats, which is never all of it. */
static QuernStatus find_overlap(const Divider *d, Text passage, double bytes_per_token,
                                size_t *size, QuernError *err) {
    enum { MAX_WIDENINGS = 2 };
    const size_t wanted = d->limits.overlap;
    *size = 0;
    if (!wanted) return QUERN_OK;
    size_t n_added, most = passage.size - 1;
    TRY(count_chunk(d->encoder, passage, 0, 0, true, true, &n_added, err));
    double reach = (double)wanted * bytes_per_token;
    for (int n_fitted = 0; n_fitted <= MAX_WIDENINGS;) {
        const size_t start = best_start(passage, passage.size - MIN((size_t)reach, most));
        const size_t tried = passage.size - start;
        size_t count = n_added;
        if (tried)
            TRY(count_chunk(d->encoder, passage, start, passage.size, true, true, &count, err));
        count -= n_added;
        if (count > wanted) {
            most = tried - 1;
            reach = (double)tried * (double)wanted / (double)count;
            continue;
        }
        *size = MAX(*size, tried);
        if (2 * count >= wanted) break;
        reach = 1.5 * reach + 1;
        n_fitted++;
    }
    return QUERN_OK;
}

static QuernStatus search_from_start(Divider *d, Passage *passage, QuernError *err) {
    const double bytes_per_token = d->bytes_per_token;
    Search s; /* its marks are too many to clear for each passage */
    s.encoder = d->encoder;
    s.text = (Text){d->text.data + d->start, d->text.size - d->start};
    s.fresh = d->covered - d->start;
    s.max_tokens = d->limits.max_tokens;
    s.fits = (Count){s.fresh, MIN((size_t)((double)s.fresh / bytes_per_token), d->limits.overlap)};
    s.too_long = (Count){0};
    s.n_marks = 0;
    s.divider = d;
    s.tallies = NULL;
    TRY(consult_survey(&s, d, err));
    if (!s.too_long.at) TRY(find_bounds(&s, bytes_per_token, err));
    TRY(find_end(&s, err));
    /* An estimate may have ruled out even one character. */
    if (s.fits.at == s.fresh) {
        const Char c = read_char((const uint8_t *)s.text.data + s.fresh, s.text.size - s.fresh);
        TRY(count_to(&s, s.fresh + c.size, &s.fits, err));
    }
    *passage = (Passage){d->start, d->start + s.fits.at, s.fits.n_tokens};
    return QUERN_OK;
}

QuernStatus qn_next_passage(Divider *d, Passage *passage, QuernError *err) {
    if (!d->bytes_per_token) d->bytes_per_token = USUAL_BYTES_PER_TOKEN;
    TRY(search_from_start(d, passage, err));
    if (passage->n_tokens > d->limits.max_tokens && d->start < d->covered) {
        d->start = d->covered; /* the overlap left no room */
        TRY(search_from_start(d, passage, err));
    }
    if (passage->n_tokens > d->limits.max_tokens)
        return FAIL(err, QUERN_ERR_FULL, "one character makes %zu tokens, and the limit is %zu",
                    passage->n_tokens, d->limits.max_tokens);

    const Text text = {d->text.data + passage->start, passage->end - passage->start};
    const double own = (double)text.size / (double)MAX(passage->n_tokens, 1);
    /* One passage of spaces that make no tokens must not spoil the guesses for many more. */
    d->bytes_per_token = (d->bytes_per_token + MIN(own, 4 * d->bytes_per_token)) / 2;
    size_t overlap = 0;
    if (passage->end < d->text.size) TRY(find_overlap(d, text, own, &overlap, err));
    d->covered = passage->end;
    d->start = passage->end - overlap;
    return QUERN_OK;
}

QuernStatus qn_find_seam(const Divider *d, size_t *seam, size_t *next_start, QuernError *err) {
    enum { LONGEST_CHAR = 4 };
    const Text text = d->text;
    const size_t latest = text.size - LONGEST_CHAR, earliest = latest - latest / 4;
    *seam = 0;
    for (Boundary kind = 0; kind < N_BOUNDARIES && !*seam; kind++)
        *seam = qn_last_boundary(text, kind, earliest, latest);
    *next_start = *seam = *seam ? *seam : latest;

    size_t overlap, count;
    const Text tail = {text.data + *seam / 2, *seam - *seam / 2};
    TRY(find_overlap(d, tail, USUAL_BYTES_PER_TOKEN, &overlap, err));
    if (!overlap) return QUERN_OK;
    /* The next passage has to keep this start, so it must be able to go beyond the seam. */
    const Char c = read_char((const uint8_t *)text.data + *seam, LONGEST_CHAR);
    TRY(count_chunk(d->encoder, text, *seam - overlap, *seam + c.size, true, true, &count, err));
    if (count <= d->limits.max_tokens) *next_start -= overlap;
    return QUERN_OK;
}

void qn_divider_free(Divider *d) {
    free(d->tallies.data);
}
