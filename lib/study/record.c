/* Packing a distribution into a record of a logits file, and unpacking it. */
#include "study/record.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <zlib.h>

#include "base/math.h"

/* Ours keeps round(ROOT_SCALE * sqrt(P)), which spends bits where a divergence feels them. */
enum { ROOT_SCALE = 16384, LONG_CODE = 128 };

/* What one of our records starts with, before it is deflated. The codes follow. */
typedef struct RecordHead {
    double offset;
    float next_logprob;
    int32_t top;
} RecordHead;

/* And one of llama.cpp's: ln P is scale * code + floor. */
typedef struct LlamaHead {
    float scale, floor;
} LlamaHead;

struct RecordCodec {
    LogitsFormat format;
    int32_t vocab_size;
    float *rows;
    uint8_t *bytes;
    float logs[ROOT_SCALE + 1]; /* ln P of each code */
};

static size_t plain_limit(int32_t vocab_size) {
    return sizeof(RecordHead) + 2 * (size_t)vocab_size;
}

size_t qn_record_limit(LogitsFormat format, int32_t vocab_size) {
    if (format == LOGITS_LLAMA) return sizeof(LlamaHead) + 2 * ROUND_UP((size_t)vocab_size, 2);
    return plain_limit(vocab_size) + plain_limit(vocab_size) / 4 + 64;
}

QuernStatus qn_codec_new(RecordCodec **out, LogitsFormat format, int32_t vocab_size, int threads,
                         QuernError *err) {
    RecordCodec *codec = *out = malloc(sizeof(*codec));
    if (!codec) return FAIL_MEMORY(err);
    codec->format = format;
    codec->vocab_size = vocab_size;
    codec->rows = calloc(threads, vocab_size * sizeof(float));
    codec->bytes = calloc(threads, plain_limit(vocab_size));
    for (int code = 0; code <= ROOT_SCALE; code++)
        codec->logs[code] = (float)(2 * qn_log((double)code / ROOT_SCALE));
    if (codec->rows && codec->bytes) return QUERN_OK;
    qn_codec_free(codec);
    *out = NULL;
    return FAIL_MEMORY(err);
}

void qn_codec_free(RecordCodec *codec) {
    if (!codec) return;
    free(codec->rows);
    free(codec->bytes);
    free(codec);
}

/* llama.cpp's */

static size_t pack_llama(const Softmax *s, uint8_t *record) {
    const float most = s->logits[s->top];
    float least = most;
    for (int32_t i = 0; i < s->size; i++) least = MIN(least, s->logits[i]);
    least = MAX(least, most + KL_CUTOFF);

    const size_t size = qn_record_limit(LOGITS_LLAMA, s->size);
    const LlamaHead head = {(most - least) / UINT16_MAX, (float)(least - s->norm)};
    const float steps = isnormal(head.scale) ? 1 / head.scale : 0;
    memset(record + size - 2, 0, 2);
    memcpy(record, &head, sizeof(head));
    for (int32_t i = 0; i < s->size; i++) {
        const uint16_t code = (uint16_t)(MAX(s->logits[i] - least, 0) * steps + 0.5f);
        memcpy(record + sizeof(head) + i * sizeof(code), &code, sizeof(code));
    }
    return size;
}

static bool unpack_llama(const uint8_t *record, int32_t next, float *logs, BaseRow *row) {
    LlamaHead head;
    memcpy(&head, record, sizeof(head));
    uint16_t code, most = 0;
    for (int32_t i = 0; i < row->softmax.size; i++) {
        memcpy(&code, record + sizeof(head) + i * sizeof(code), sizeof(code));
        logs[i] = head.scale * (float)code + head.floor;
        if (code <= most) continue;
        most = code;
        row->softmax.top = i;
    }
    row->next_logprob = logs[next];
    /* There is no checksum, but these hold for any distribution, and not for a run of zeros. */
    return head.scale >= 0 && head.floor < 0 && head.floor > -64 && logs[row->softmax.top] < 1e-3f;
}

/* Ours */

/* Codes repeat only as runs of zeros, and looking for more would take ten times as long. */
static size_t deflate_runs(uint8_t *out, size_t capacity, uint8_t *in, size_t size) {
    z_stream z = {.next_in = in, .avail_in = size, .next_out = out, .avail_out = capacity};
    if (deflateInit2(&z, Z_BEST_SPEED, Z_DEFLATED, MAX_WBITS, 8, Z_RLE) != Z_OK) return 0;
    const bool whole = deflate(&z, Z_FINISH) == Z_STREAM_END;
    deflateEnd(&z);
    return whole ? z.total_out : 0;
}

static size_t pack_ours(const RecordCodec *codec, const Softmax *s, int32_t next, float *row,
                        uint8_t *plain, uint8_t *record) {
    uint8_t *at = plain + sizeof(RecordHead);
    qn_probabilities(s, 0.5f, row);
    for (int32_t i = 0; i < s->size; i++) {
        const int code = (int)(MIN(row[i], 1) * ROOT_SCALE + 0.5f);
        row[i] = codec->logs[code];
        if (code >= LONG_CODE) *at++ = (uint8_t)(LONG_CODE + (code >> 8));
        *at++ = (uint8_t)code;
    }
    const Softmax rounded = {.logits = row, .size = s->size, .top = s->top};
    const RecordHead head = {qn_kl_divergence(&rounded, s, KL_CUTOFF),
                             (float)log_probability(s, next), s->top};
    memcpy(plain, &head, sizeof(head));
    return deflate_runs(record, qn_record_limit(LOGITS_QUERN, s->size), plain, at - plain);
}

static bool unpack_ours(const RecordCodec *codec, const uint8_t *record, size_t size, float *logs,
                        uint8_t *plain, BaseRow *row) {
    RecordHead head;
    uLongf plain_size = plain_limit(codec->vocab_size);
    if (uncompress(plain, &plain_size, record, size) != Z_OK || plain_size < sizeof(head))
        return false;
    memcpy(&head, plain, sizeof(head));
    const uint8_t *at = plain + sizeof(head), *end = plain + plain_size;
    for (int32_t i = 0; i < codec->vocab_size; i++) {
        if (at == end) return false;
        int code = *at++;
        if (code >= LONG_CODE) {
            if (at == end) return false;
            code = (code - LONG_CODE) << 8 | *at++;
        }
        if (code > ROOT_SCALE) return false;
        logs[i] = codec->logs[code];
    }
    row->softmax.top = head.top;
    row->offset = head.offset;
    row->next_logprob = head.next_logprob;
    return at == end && head.top >= 0 && head.top < codec->vocab_size &&
           isfinite(head.offset + head.next_logprob + logs[head.top]);
}

static float *row_of(const RecordCodec *codec, int thread) {
    return codec->rows + (size_t)thread * codec->vocab_size;
}

static uint8_t *bytes_of(const RecordCodec *codec, int thread) {
    return codec->bytes + thread * plain_limit(codec->vocab_size);
}

size_t qn_record_pack(RecordCodec *codec, int thread, const Softmax *s, int32_t next,
                      uint8_t *record) {
    if (codec->format == LOGITS_LLAMA) return pack_llama(s, record);
    return pack_ours(codec, s, next, row_of(codec, thread), bytes_of(codec, thread), record);
}

bool qn_record_unpack(RecordCodec *codec, int thread, const uint8_t *record, size_t size,
                      int32_t next, BaseRow *row) {
    float *logs = row_of(codec, thread);
    *row = (BaseRow){.softmax = {.logits = logs, .size = codec->vocab_size}};
    if (codec->format == LOGITS_LLAMA) return unpack_llama(record, next, logs, row);
    return unpack_ours(codec, record, size, logs, bytes_of(codec, thread), row);
}
