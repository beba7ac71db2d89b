#include "format/gguf_hash.h"

#include <ctype.h>

#include "config.h"

#if QN_HAVE_CURL /* which brings Nettle */

#include <nettle/base16.h>
#include <nettle/sha2.h>
#include <nettle/version.h>

#include "base/pool.h"

enum { STEP_BYTES = 16 << 20 };

typedef struct Hasher {
    struct sha256_ctx states[2]; /* the whole file's, and the tensor's */
    const uint8_t *data;
    size_t size;
} Hasher;

static void update(void *arg, int task, int thread) {
    Hasher *h = arg;
    (void)thread;
    struct sha256_ctx state = h->states[task]; /* the two share a cache line */
    sha256_update(&state, h->size, h->data);
    h->states[task] = state;
}

/* Leaves the state ready for the next bytes. */
static Hash finish(struct sha256_ctx *state) {
    uint8_t digest[SHA256_DIGEST_SIZE];
    Hash hash = {0};
#if NETTLE_VERSION_MAJOR < 4
    sha256_digest(state, sizeof(digest), digest);
#else
    sha256_digest(state, digest);
#endif
    base16_encode_update(hash.digits, sizeof(digest), digest);
    return hash;
}

QuernStatus qn_gguf_hash(const Gguf *gguf, Hash *whole, Hash *each, HashProgress *progress,
                         void *arg, QuernError *err) {
    const int n_states = each ? 2 : 1;
    Pool *pool;
    TRY(qn_pool_new(&pool, MIN(n_states, qn_default_threads()), err));
    Hasher h;
    for (int i = 0; i < n_states; i++) sha256_init(&h.states[i]);

    size_t done = 0, total = 0;
    for (size_t i = 0; i < gguf->n_tensors; i++) total += gguf->tensors[i].size;
    for (size_t i = 0; i < gguf->n_tensors; i++) {
        const GgufTensor *t = &gguf->tensors[i];
        for (size_t at = 0; at < t->size; at += STEP_BYTES) {
            h.data = t->data + at;
            h.size = MIN(t->size - at, STEP_BYTES);
            qn_pool_run(pool, n_states, update, &h);
            qn_file_release(h.data, h.size);
            done += h.size;
            progress(arg, done, total);
        }
        if (each) each[i] = finish(&h.states[1]);
    }
    *whole = finish(&h.states[0]);
    qn_pool_free(pool);
    return QUERN_OK;
}

#else

QuernStatus qn_gguf_hash(const Gguf *gguf, Hash *whole, Hash *each, HashProgress *progress,
                         void *arg, QuernError *err) {
    (void)gguf, (void)whole, (void)each, (void)progress, (void)arg;
    qn_error_set(err, QUERN_ERR_UNSUPPORTED, "hash: this quern was built without Nettle");
    qn_error_hint(err, "install the headers of libcurl and Nettle, and build it again");
    return QUERN_ERR_UNSUPPORTED;
}

#endif

static bool is_among(char byte, const char *set) {
    return byte && strchr(set, byte);
}

/* Takes the bytes before the first of `ends`, and drops the run of those that follows. */
static Text take_field(Text *rest, const char *ends, size_t longest_run) {
    size_t size = 0, run = 0;
    while (size < rest->size && !is_among(rest->data[size], ends)) size++;
    while (run < longest_run && size + run < rest->size && is_among(rest->data[size + run], ends))
        run++;
    const Text field = {rest->data, size};
    *rest = (Text){rest->data + size + run, rest->size - size - run};
    return field;
}

static bool read_hash(Hash *hash, Text digits) {
    *hash = (Hash){0};
    if (digits.size != HASH_DIGITS) return false;
    for (size_t i = 0; i < HASH_DIGITS; i++) {
        if (!isxdigit((unsigned char)digits.data[i])) return false;
        hash->digits[i] = (char)tolower((unsigned char)digits.data[i]);
    }
    return true;
}

static bool is_passed_over(Text kind) {
    return text_starts(kind, TEXT("#")) || text_equal(kind, TEXT("xxh64")) ||
           text_equal(kind, TEXT("sha1")) || text_equal(kind, TEXT("uuid"));
}

QuernStatus qn_manifest_next(Text *rest, size_t *number, ManifestLine *line, QuernError *err) {
    *line = (ManifestLine){0};
    while (rest->size) {
        Text text = take_field(rest, "\n", 1);
        ++*number;
        while (text.size && is_among(text.data[text.size - 1], " \t\r")) text.size--;
        const Text kind = take_field(&text, " \t", SIZE_MAX);
        if (is_passed_over(kind) || (!kind.size && !text.size)) continue;
        const Text digits = take_field(&text, " \t", SIZE_MAX);
        if (!text_equal(kind, TEXT("sha256")) || !read_hash(&line->hash, digits) || !text.size)
            return FAIL(err, QUERN_ERR_FORMAT, "line %zu: is not 'sha256 HASH FILE[:TENSOR]'",
                        *number);
        line->name = text;
        break;
    }
    return QUERN_OK;
}
