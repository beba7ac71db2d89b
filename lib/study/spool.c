/* A row is a head, a bit for each token, and the logits of those whose bit is set. The others are
 * too unlikely to count in a divergence. */
#include "study/spool.h"

#include <errno.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include "base/file.h"

/* Below the cutoff by more than rounding can make up. */
#define LEAST_KEPT (KL_CUTOFF - 0.125)

typedef struct RowHead {
    double norm, next_logprob;
    int32_t top, n_kept;
} RowHead;

struct Spool {
    FILE *stream;
    char path[PATH_MAX];
    int32_t vocab_size;
    uint64_t room;
    int write_errno;
    uint8_t *bits;
    float *kept;
};

static size_t bit_bytes(const Spool *s) {
    return DIV_UP((size_t)s->vocab_size, 8);
}

static QuernStatus open_stream(Spool *s, const char *folder, QuernError *err) {
    int fd;
    struct statvfs disk;
    struct rlimit limit;
    if (statvfs(folder, &disk) || getrlimit(RLIMIT_FSIZE, &limit))
        return FAIL_ERRNO(err, "%s", folder);
    s->room = MIN((uint64_t)disk.f_bavail * disk.f_frsize / 2, limit.rlim_cur);
    TRY(qn_open_temporary(&fd, s->path, folder, err));
    s->stream = fdopen(fd, "w+b");
    if (s->stream) return QUERN_OK;
    close(fd);
    return FAIL_MEMORY(err);
}

QuernStatus qn_spool_open(Spool **spool, const char *folder, int32_t vocab_size, QuernError *err) {
    Spool *s = calloc(1, sizeof(*s));
    *spool = NULL;
    if (!s) return FAIL_MEMORY(err);
    s->vocab_size = vocab_size;
    s->bits = malloc(bit_bytes(s));
    s->kept = calloc(vocab_size, sizeof(float));
    const QuernStatus status = s->bits && s->kept ? open_stream(s, folder, err) : FAIL_MEMORY(err);
    if (status)
        qn_spool_close(s);
    else
        *spool = s;
    return status;
}

void qn_spool_close(Spool *s) {
    if (!s) return;
    if (s->stream) fclose(s->stream);
    free(s->bits);
    free(s->kept);
    free(s);
}

static void put(Spool *s, const void *data, size_t size) {
    if (s->write_errno) return;
    if (size > s->room)
        s->write_errno = ENOSPC;
    else if (fwrite(data, 1, size, s->stream) != size)
        s->write_errno = errno;
    else
        s->room -= size;
}

void qn_spool_write(Spool *s, const Softmax *softmax, int32_t next) {
    RowHead head = {softmax->norm, log_probability(softmax, next), softmax->top, 0};
    memset(s->bits, 0, bit_bytes(s));
    for (int32_t i = 0; i < s->vocab_size; i++) {
        const bool keep = i == head.top || log_probability(softmax, i) > LEAST_KEPT;
        s->bits[i / 8] |= keep << i % 8;
        s->kept[head.n_kept] = softmax->logits[i];
        head.n_kept += keep;
    }
    put(s, &head, sizeof(head));
    put(s, s->bits, bit_bytes(s));
    put(s, s->kept, head.n_kept * sizeof(float));
}

QuernStatus qn_spool_rewind(Spool *s, QuernError *err) {
    errno = s->write_errno;
    if (errno || fseek(s->stream, 0, SEEK_SET)) return FAIL_ERRNO(err, "%s", s->path);
    return QUERN_OK;
}

static QuernStatus get(Spool *s, void *data, size_t size, QuernError *err) {
    if (fread(data, 1, size, s->stream) == size) return QUERN_OK;
    return FAIL(err, QUERN_ERR_IO, "%s: the base's logits cannot be read back", s->path);
}

QuernStatus qn_spool_read(Spool *s, float *logits, BaseRow *row, QuernError *err) {
    RowHead head;
    TRY(get(s, &head, sizeof(head), err));
    TRY(get(s, s->bits, bit_bytes(s), err));
    TRY(get(s, s->kept, MIN(head.n_kept, s->vocab_size) * sizeof(float), err));
    const float *kept = s->kept;
    for (int32_t i = 0; i < s->vocab_size; i++)
        logits[i] = s->bits[i / 8] >> i % 8 & 1 ? *kept++ : -INFINITY;
    *row = (BaseRow){.softmax = {logits, s->vocab_size, head.top, head.norm},
                     .next_logprob = head.next_logprob};
    return QUERN_OK;
}
