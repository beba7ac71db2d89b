/* A search narrows down how much text fits, and counts tokens only at boundaries that could end the
 * passage. A count starts from the last cut that an earlier one passed, so most text is tokenized
 * once. The last count is always that of the passage itself, so nothing relies on more text having
 * more tokens, which is only nearly so. */
#include "tokenizer/passages.h"

#include "tokenizer/boundaries.h"
#include "tokenizer/unicode.h"

enum {
    MAX_MARKS = 32,
    WORTH_A_MARK = 96, /* bytes */
    CUT_SEARCH = 256,  /* bytes */
    JOIN_SLACK = 2,    /* tokens that two texts may lose when they are joined */
    MAX_GUESSES = 6,   /* before the search bisects */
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
    Count from = s->n_marks ? s->marks[s->n_marks - 1].count : (Count){0};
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
 * than the inside of a word, and any grapheme's end than its inside. */
static size_t best_candidate(const Search *s, size_t limit) {
    /* Where there is no word's end to find, a passage that is nearly full is good enough. */
    const bool is_full =
        s->fits.at > s->fresh && s->fits.n_tokens >= s->max_tokens - s->max_tokens / 16;
    const size_t near = s->fresh + (limit - s->fresh) / 2;
    for (Boundary kind = 0; kind < N_BOUNDARIES; kind++) {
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

/* Leaves the passage in `fits`, which stays at `fresh` if there is none. */
static QuernStatus find_end(Search *s, double bytes_per_token, QuernError *err) {
    /* The first count is at a likely end, a little short of the likely limit. */
    const size_t likely = (size_t)(0.97 * (double)s->max_tokens * bytes_per_token);
    if (likely >= s->text.size) {
        TRY(try_end(s, s->text.size, err));
    } else if (likely > s->fresh) {
        s->too_long.at = likely + 1;
        const size_t end = best_candidate(s, likely);
        s->too_long.at = 0;
        if (end) TRY(try_end(s, end, err));
    }
    if (!s->too_long.at && s->fits.at < s->text.size) TRY(overshoot(s, bytes_per_token, err));

    for (int n_guesses = 0; s->fits.at < s->text.size; n_guesses++) {
        const size_t known = s->fits.at, end = best_candidate(s, guess_limit(s, n_guesses));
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

static QuernStatus search_from_start(const Divider *d, double bytes_per_token, Passage *passage,
                                     QuernError *err) {
    Search s; /* its marks are too many to clear for each passage */
    s.encoder = d->encoder;
    s.text = (Text){d->text.data + d->start, d->text.size - d->start};
    s.fresh = d->covered - d->start;
    s.max_tokens = d->limits.max_tokens;
    s.fits = (Count){s.fresh, MIN((size_t)((double)s.fresh / bytes_per_token), d->limits.overlap)};
    s.too_long = (Count){0};
    s.n_marks = 0;
    TRY(find_end(&s, bytes_per_token, err));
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
    TRY(search_from_start(d, d->bytes_per_token, passage, err));
    if (passage->n_tokens > d->limits.max_tokens && d->start < d->covered) {
        d->start = d->covered; /* the overlap left no room */
        TRY(search_from_start(d, d->bytes_per_token, passage, err));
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
