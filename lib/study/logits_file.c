/* The header of a logits file and the framing of its records. record.c codes the records. */
#include "study/logits_file.h"

#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <zlib.h>

enum { VERSION = 1, MAGIC_SIZE = 8, MAX_FILE_VOCAB = 1 << 24, MAX_FILE_TOKENS = 1 << 28 };

static const char *const magics[] = {[LOGITS_QUERN] = "QNLOGITS", [LOGITS_LLAMA] = "_logits_"};

/* What follows the magic in ours alone. */
typedef struct Preamble {
    uint32_t version, checksum;
    int32_t bos;
    uint32_t spelling;
} Preamble;

/* And then in both, before the tokens. */
typedef struct Counts {
    int32_t length, vocab_size, n_chunks;
} Counts;

static size_t token_bytes(const Chunks *chunks) {
    return (size_t)chunks->count * chunks->length * sizeof(int32_t);
}

static uint32_t checksum(const Counts *counts, const Chunks *chunks, uint32_t spelling) {
    uLong crc = crc32_z(0, (const Bytef *)&chunks->bos, sizeof(chunks->bos));
    crc = crc32_z(crc, (const Bytef *)&spelling, sizeof(spelling));
    crc = crc32_z(crc, (const Bytef *)counts, sizeof(*counts));
    return crc32_z(crc, (const Bytef *)chunks->tokens, token_bytes(chunks));
}

uint32_t qn_logits_spelling(const Chunks *chunks, const QuernVocab *vocab) {
    uLong crc = 0;
    for (size_t i = 0; i < (size_t)chunks->count * chunks->length; i++) {
        size_t size;
        const char *text = quern_token_text(vocab, chunks->tokens[i], &size);
        if (size) crc = crc32_z(crc, (const Bytef *)text, size);
    }
    return crc;
}

bool qn_logits_suit(const LogitsReader *r, const QuernVocab *vocab) {
    Chunks all = r->chunks;
    all.count = r->n_chunks;
    return r->format == LOGITS_LLAMA || qn_logits_spelling(&all, vocab) == r->spelling;
}

static size_t llama_file_size(int32_t vocab_size, const Chunks *chunks) {
    return MAGIC_SIZE + sizeof(Counts) + token_bytes(chunks) +
           count_scored(chunks) * qn_record_limit(LOGITS_LLAMA, vocab_size);
}

QuernStatus qn_logits_begin(OutputFile *file, LogitsFormat format, int32_t vocab_size,
                            const Chunks *chunks, uint32_t spelling, QuernError *err) {
    if (token_bytes(chunks) / sizeof(int32_t) > MAX_FILE_TOKENS)
        return FAIL(err, QUERN_ERR_ARGUMENT, "a logits file holds at most %d tokens",
                    MAX_FILE_TOKENS);
    const Counts counts = {chunks->length, vocab_size, chunks->count};
    const Preamble preamble = {VERSION, checksum(&counts, chunks, spelling), chunks->bos, spelling};
    if (format == LOGITS_LLAMA)
        TRY(qn_output_reserve(file, llama_file_size(vocab_size, chunks), err));
    TRY(qn_output_write(file, magics[format], MAGIC_SIZE, err));
    if (format == LOGITS_QUERN) TRY(qn_output_write(file, &preamble, sizeof(preamble), err));
    TRY(qn_output_write(file, &counts, sizeof(counts), err));
    return qn_output_write(file, chunks->tokens, token_bytes(chunks), err);
}

QuernStatus qn_logits_write(OutputFile *file, LogitsFormat format, const uint8_t *record,
                            size_t size, QuernError *err) {
    if (format == LOGITS_QUERN)
        TRY(qn_output_write(file, &(uint32_t){size}, sizeof(uint32_t), err));
    return qn_output_write(file, record, size, err);
}

static QuernStatus read_exactly(LogitsReader *r, void *data, size_t size, QuernError *err) {
    if (fread(data, 1, size, r->stream) == size) return QUERN_OK;
    if (ferror(r->stream)) return FAIL_ERRNO(err, "%s", r->name);
    return FAIL(err, QUERN_ERR_FORMAT, "%s: incomplete: it ends before its last position", r->name);
}

static QuernStatus read_format(LogitsReader *r, Preamble *preamble, QuernError *err) {
    char magic[MAGIC_SIZE] = "";
    if (!fread(magic, sizeof(magic), 1, r->stream) && ferror(r->stream))
        return FAIL_ERRNO(err, "%s", r->name);
    r->format = memcmp(magic, magics[LOGITS_LLAMA], MAGIC_SIZE) ? LOGITS_QUERN : LOGITS_LLAMA;
    if (r->format == LOGITS_LLAMA) return QUERN_OK;
    if (memcmp(magic, magics[LOGITS_QUERN], MAGIC_SIZE) != 0) {
        qn_error_set(err, QUERN_ERR_FORMAT, "%s: not a logits file of quern or llama.cpp", r->name);
        qn_error_hint(err, "--save-all-logits makes one, and --base takes a model");
        return QUERN_ERR_FORMAT;
    }
    TRY(read_exactly(r, preamble, sizeof(*preamble), err));
    if (preamble->version == VERSION) return QUERN_OK;
    return FAIL(err, QUERN_ERR_UNSUPPORTED, "%s: a logits file of version %u; quern reads %d",
                r->name, preamble->version, VERSION);
}

static QuernStatus damaged(const LogitsReader *r, const char *part, QuernError *err) {
    return FAIL(err, QUERN_ERR_FORMAT, "%s: %s is damaged", r->name, part);
}

static QuernStatus read_header(LogitsReader *r, size_t file_size, QuernError *err) {
    Preamble preamble = {.bos = -1};
    Counts c;
    TRY(read_format(r, &preamble, err));
    TRY(read_exactly(r, &c, sizeof(c), err));
    if (c.length < 3 || c.n_chunks < 1 || c.n_chunks > MAX_FILE_TOKENS / c.length ||
        c.vocab_size < 1 || c.vocab_size > MAX_FILE_VOCAB || preamble.bos >= c.vocab_size)
        return damaged(r, "the header", err);
    r->vocab_size = c.vocab_size;
    r->n_chunks = c.n_chunks;
    r->spelling = preamble.spelling;
    Chunks *chunks = &r->chunks;
    *chunks = (Chunks){.length = c.length, .count = c.n_chunks, .bos = preamble.bos};

    /* llama.cpp leaves a part of a file behind when it is interrupted. */
    const size_t needed =
        r->format == LOGITS_LLAMA ? llama_file_size(c.vocab_size, chunks) : token_bytes(chunks);
    if (r->is_regular && file_size < needed)
        return FAIL(err, QUERN_ERR_FORMAT, "%s: incomplete: it has %zu bytes of at least %zu",
                    r->name, file_size, needed);
    chunks->tokens = malloc(token_bytes(chunks));
    if (!chunks->tokens) return FAIL_MEMORY(err);
    TRY(read_exactly(r, chunks->tokens, token_bytes(chunks), err));
    if (r->format == LOGITS_QUERN && preamble.checksum != checksum(&c, chunks, r->spelling))
        return damaged(r, "the header", err);
    for (size_t i = 0; i < token_bytes(chunks) / sizeof(int32_t); i++)
        if (chunks->tokens[i] < 0 || chunks->tokens[i] >= c.vocab_size)
            return damaged(r, "the list of tokens", err);
    return QUERN_OK;
}

QuernStatus qn_logits_open(LogitsReader *r, const char *path, QuernError *err) {
    const bool standard = !strcmp(path, "-");
    struct stat info;
    *r = (LogitsReader){.stream = standard ? stdin : fopen(path, "rbe"),
                        .name = standard ? "standard input" : path};
    if (!r->stream || fstat(fileno(r->stream), &info)) return FAIL_ERRNO(err, "%s", r->name);
    r->id = file_id_of(&info);
    r->is_regular = !standard && S_ISREG(info.st_mode);
    return read_header(r, info.st_size, err);
}

QuernStatus qn_logits_read(LogitsReader *r, uint8_t *record, size_t *size, QuernError *err) {
    const size_t limit = qn_record_limit(r->format, r->vocab_size);
    uint32_t stored = limit;
    if (r->format == LOGITS_QUERN) TRY(read_exactly(r, &stored, sizeof(stored), err));
    if (stored > limit) return damaged(r, "a record", err);
    *size = stored;
    return read_exactly(r, record, stored, err);
}

void qn_logits_close(LogitsReader *r) {
    if (r->stream && r->stream != stdin) fclose(r->stream);
    qn_chunks_free(&r->chunks);
    *r = (LogitsReader){0};
}
