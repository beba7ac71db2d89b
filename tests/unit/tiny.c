#include "tiny.h"

#include <stdlib.h>

#include "check.h"
#include "model/family.h"
#include "tokenizer/keys.h"

/* The bytes make "é" and "中" only in the right order. */
static const char *const TINY_TOKENS[] = {
    "<unk>", "<s>", "</s>", "a",  "b",      "c",      "ab",     "abc",    "bca",    ".",
    "x",     "y",   "▁",    "▁▁", "<0x0A>", "<0xC3>", "<0xA9>", "<0xE4>", "<0xB8>", "<0xAD>",
};

static void add_tiny_vocab(Gguf *gguf) {
    enum { N = COUNT(TINY_TOKENS) };
    Text tokens[N];
    int32_t types[N];
    for (int id = 0; id < N; id++) {
        tokens[id] = text_of(TINY_TOKENS[id]);
        types[id] = id <= TINY_EOS                    ? TOKEN_CONTROL
                    : qn_spelled_byte(tokens[id]) < 0 ? TOKEN_NORMAL
                                                      : TOKEN_BYTE;
    }
    assert_ok(qn_gguf_set_string(gguf, GGML_KEY("model"), "llama", &err));
    assert_ok(qn_gguf_set_bool(gguf, GGML_KEY("add_eos_token"), true, &err));
    assert_ok(qn_gguf_set(gguf, (GgufKey){GGML_KEY("tokens"), GGUF_STRING, true, N, tokens}, &err));
    assert_ok(qn_gguf_set(gguf, (GgufKey){GGML_KEY("token_type"), GGUF_I32, true, N, types}, &err));
}

void write_random(Gguf *gguf, const char *path, uint64_t seed) {
    GgufWriter *writer;
    assert_ok(qn_gguf_writer_open(&writer, gguf, path, NULL, &err));
    seed <<= 32;
    for (size_t t = 0; t < gguf->n_tensors; t++) {
        const GgufTensor *tensor = &gguf->tensors[t];
        float *values = malloc(tensor->size);
        for (size_t i = 0; i < tensor->size / sizeof(float); i++)
            values[i] = (tensor->n_dims == 1) + 0.3f * random_float(&seed);
        assert_ok(qn_gguf_writer_append(writer, values, tensor->size, &err));
        free(values);
    }
    assert_ok(qn_gguf_writer_commit(writer, &err));
    qn_gguf_writer_close(writer);
    qn_gguf_close(gguf);
}

static void write_tiny_model(const char *path, const char *config_text, uint64_t seed) {
    json_t *config = json_loads(config_text, 0, NULL);
    Gguf gguf = {0};
    Hyper h;
    assert_ok(qn_hyper_from_config(&h, config, &err));
    assert_ok(qn_hyper_write(&h, &gguf, &err));
    add_tiny_vocab(&gguf);
    for (Slot slot = {0}; qn_next_slot(&h, &slot);)
        if (!slot.optional)
            assert_ok(qn_gguf_add_tensor(&gguf, slot.name, qn_type(TYPE_F32), slot.n_dims,
                                         slot.dims, &err));
    write_random(&gguf, path, seed);
    json_decref(config);
}

QuernVocab *tiny_vocab(void) {
    QuernVocab *vocab;
    write_tiny_model("vocab.gguf", TINY_LLAMA(""), 0);
    assert_ok(quern_vocab_open(&vocab, "vocab.gguf", &err));
    return vocab;
}

QuernModel *tiny_model(const char *config, uint64_t seed) {
    QuernModel *model;
    write_tiny_model("model.gguf", config, seed);
    assert_ok(quern_model_open(&model, "model.gguf", &(QuernModelParams){.threads = 1}, &err));
    return model;
}
