/* Reads a tokenizer.model: SentencePiece's ModelProto, in the wire format of protocol buffers. */
#include "tokenizer/convert/spec.h"

enum { WIRE_VARINT, WIRE_64_BITS, WIRE_BYTES, WIRE_32_BITS = 5 };
enum { MODEL_PIECE = 1, MODEL_TRAINER, MODEL_NORMALIZER };
enum { PIECE_TEXT = 1, PIECE_SCORE, PIECE_TYPE };
enum {
    TRAINER_TYPE = 3,
    TRAINER_SPACE_AS_SUFFIX = 24,
    TRAINER_BYTE_FALLBACK = 35,
    TRAINER_BOS = 41,
    TRAINER_EOS,
    TRAINER_PADDING,
};
enum { NORMALIZER_CHARSMAP = 2, NORMALIZER_PREFIX, NORMALIZER_SQUEEZE, NORMALIZER_ESCAPE };
enum { TYPE_UNIGRAM = 1, TYPE_BPE };

typedef struct Field {
    uint64_t number, value;
    Text bytes;
} Field;

typedef struct Proto {
    TokenizerSpec *spec;
    uint64_t type;
    bool damaged, byte_fallback, odd_spaces, has_normalizer;
} Proto;

static uint64_t read_varint(Proto *p, Text *rest) {
    uint64_t value = 0;
    for (int shift = 0; shift < 64 && rest->size; shift += 7) {
        const uint8_t byte = *rest->data++;
        rest->size--;
        value |= (uint64_t)(byte & 0x7f) << shift;
        if (byte < 0x80) return value;
    }
    p->damaged = true;
    return 0;
}

/* Returns false at the end of the message, and if it is damaged. */
static bool next_field(Proto *p, Text *rest, Field *field) {
    if (!rest->size || p->damaged) return false;
    const uint64_t tag = read_varint(p, rest);
    uint64_t size = 0;
    *field = (Field){.number = tag >> 3};
    switch (tag & 7) {
    case WIRE_VARINT: field->value = read_varint(p, rest); break;
    case WIRE_64_BITS: size = 8; break;
    case WIRE_BYTES: size = read_varint(p, rest); break;
    case WIRE_32_BITS: size = 4; break;
    default: p->damaged = true;
    }
    p->damaged |= size > rest->size || !field->number;
    if (p->damaged) return false;
    field->bytes = (Text){rest->data, size};
    *rest = (Text){rest->data + size, rest->size - size};
    return true;
}

static QuernStatus read_piece(Proto *p, Text message, QuernError *err) {
    SpecToken token = {TEXT(""), 0, TOKEN_NORMAL};
    float score = 0;
    for (Field f; next_field(p, &message, &f);) {
        if (f.number == PIECE_TEXT) token.text = f.bytes;
        if (f.number == PIECE_SCORE && f.bytes.size == 4) memcpy(&score, f.bytes.data, 4);
        if (f.number == PIECE_TYPE && f.value >= TOKEN_NORMAL && f.value <= TOKEN_BYTE)
            token.type = f.value;
    }
    token.score = score;
    p->damaged |= score != score;
    return qn_spec_set(p->spec, spec_size(p->spec), token, err);
}

static void read_trainer(Proto *p, Text message) {
    for (Field f; next_field(p, &message, &f);) {
        const int32_t id = f.value < MAX_TOKENS ? (int32_t)f.value : NO_TOKEN;
        if (f.number == TRAINER_TYPE) p->type = f.value;
        if (f.number == TRAINER_SPACE_AS_SUFFIX) p->odd_spaces |= f.value;
        if (f.number == TRAINER_BYTE_FALLBACK) p->byte_fallback = f.value;
        if (f.number == TRAINER_BOS) p->spec->bos = id;
        if (f.number == TRAINER_EOS) p->spec->eos = id;
        if (f.number == TRAINER_PADDING) p->spec->padding = id;
    }
}

static void read_normalizer(Proto *p, Text message) {
    p->has_normalizer = true;
    for (Field f; next_field(p, &message, &f);) {
        if (f.number == NORMALIZER_CHARSMAP)
            buffer_add(&p->spec->charsmap, f.bytes.data, f.bytes.size);
        if (f.number == NORMALIZER_PREFIX) p->spec->space_prefix = f.value;
        if (f.number == NORMALIZER_SQUEEZE) p->spec->squeezes_spaces = f.value;
        if (f.number == NORMALIZER_ESCAPE) p->odd_spaces |= !f.value;
    }
}

static QuernStatus read_fields(Proto *p, Text model, QuernError *err) {
    const size_t size = model.size;
    for (Field f; next_field(p, &model, &f);) {
        if (f.number == MODEL_PIECE) TRY(read_piece(p, f.bytes, err));
        if (f.number == MODEL_TRAINER) read_trainer(p, f.bytes);
        if (f.number == MODEL_NORMALIZER) read_normalizer(p, f.bytes);
    }
    /* The normalizer comes last, so a file that was cut between two pieces lacks it. */
    if (p->damaged || !p->has_normalizer || !spec_size(p->spec))
        return FAIL(
            err, QUERN_ERR_FORMAT,
            "is incomplete or not a SentencePiece model: reading stopped at byte %zu of %zu",
            size - model.size, size);
    if (p->type != TYPE_UNIGRAM && p->type != TYPE_BPE)
        return FAIL(err, QUERN_ERR_UNSUPPORTED, "model_type: is neither unigram nor BPE");
    if (p->odd_spaces)
        return FAIL(err, QUERN_ERR_UNSUPPORTED,
                    "treat_whitespace_as_suffix or escape_whitespaces: is not at its default");
    return p->spec->charsmap.failed ? FAIL_MEMORY(err) : QUERN_OK;
}

/* SentencePiece's BPE matches user-defined pieces in normalized text, so no new space follows them.
 * Its Unigram only gives them a score that is hard to beat. */
static QuernStatus add_reserved(TokenizerSpec *spec, QuernError *err) {
    json_t *special = json_pack("{sb}", "special", 1), *user = json_pack("{sb}", "verbatim", 1);
    QuernStatus status = special && user ? QUERN_OK : FAIL_MEMORY(err);
    for (int32_t id = 0; !status && id < spec_size(spec); id++) {
        SpecToken token = spec_tokens(spec)[id];
        if (token.type == TOKEN_USER && spec->kind == SPEC_UNIGRAM)
            spec_tokens(spec)[id] = token = (SpecToken){token.text, -0.1f, TOKEN_NORMAL};
        if (token.type == TOKEN_UNKNOWN) spec->unknown = id;
        if (token.type != TOKEN_UNKNOWN && token.type != TOKEN_CONTROL && token.type != TOKEN_USER)
            continue;
        status = qn_spec_add(spec, id, token.text, token.type == TOKEN_USER ? user : special, err);
    }
    json_decref(special);
    json_decref(user);
    return status;
}

QuernStatus qn_spec_from_sentencepiece(TokenizerSpec *spec, Text model, QuernError *err) {
    Proto p = {.spec = spec, .type = TYPE_UNIGRAM};
    spec->from_sentencepiece = true;
    spec->bos = 1;
    spec->eos = 2;
    spec->space_prefix = spec->squeezes_spaces = true;
    TRY(read_fields(&p, model, err));
    const bool bpe = p.type == TYPE_BPE;
    spec->kind = bpe ? SPEC_SPM : SPEC_UNIGRAM;
    TRY(add_reserved(spec, err));

    /* The file does not say what surrounds text, so follow Llama and T5. */
    const int32_t affix = bpe ? spec->bos : spec->eos;
    int failed = 0;
    if (affix != NO_TOKEN && affix < spec_size(spec))
        failed = json_array_append_new(json_object_get(spec->pipeline, bpe ? "before" : "after"),
                                       json_integer(affix));
    failed |= json_object_update_new(
        spec->pipeline,
        json_pack("{s{ss sb sb} s{ss si si sb sb sb}}", "normalizer", "type", "SentencePiece",
                  "add_dummy_prefix", spec->space_prefix, "remove_extra_whitespaces",
                  spec->squeezes_spaces, "model", "type", bpe ? "ScoredBPE" : "Unigram", "size",
                  spec_size(spec), "unk_id", spec->unknown, "byte_fallback", p.byte_fallback,
                  "fuse_unk", 1, "hide_reserved", 1));
    return failed ? FAIL_MEMORY(err) : QUERN_OK;
}
