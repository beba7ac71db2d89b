/* The family table, and shapes with random weights. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "check.h"
#include "model/family.h"
#include "model/head.h"
#include "model/source/source.h"
#include "quant/presets.h"

static int64_t count_weights(const Gguf *gguf) {
    int64_t count = 0;
    for (size_t i = 0; i < gguf->n_tensors; i++)
        count += gguf->tensors[i].dims[0] * tensor_rows(&gguf->tensors[i]);
    return count;
}

TEST(shapes_have_the_published_sizes_and_use_every_tensor) {
    /* As transformers counts them, and a prediction head's from its sizes. */
    static const int64_t published[] = {1235814400, 6738415616, 8030261248, 223372800,   155199488,
                                        596049920,  2559593472, 752393024,  772845888,   8953803264,
                                        9197093888, 3465014336, 1819798592, 20914757184, 3481494464,
                                        399974400,  382054400,  335883520,  472671424,   716321536,
                                        440453376,  3892610560, 3602412544};
    assert_null(qn_shape_names[COUNT(published)]);
    for (size_t i = 0; i < COUNT(published); i++) {
        Source *source;
        Graph graph = {0};
        ModelInfo info;
        assert_ok(qn_source_shape(&source, qn_shape_names[i], "Q4_K_M", &err));
        assert_int_equal(count_weights(qn_source_gguf(source)), published[i]);
        assert_ok(qn_source_graph(source, &graph, &info, &err));
        size_t n_used = 0;
        for (WeightId id = 1; id < graph.n_weights; id++) {
            const Weight *w = &graph.weights[id]; /* a convolution's taps become a constant */
            n_used += w->uses && (w->origin || strstr(w->name, "conv"));
        }
        const Gguf *gguf = qn_source_gguf(source);
        assert_ok(qn_source_use_head(&source, NULL, &err));
        for (size_t t = 0; qn_source_head(source) && t < gguf->n_tensors; t++)
            n_used += qn_tensor_layer(gguf->tensors[t].name) == graph.n_layers;
        const size_t n_spare = strcmp(info.family, "rwkv7") ? 0 : 3; /* its first layer's */
        assert_int_equal(n_used + n_spare, gguf->n_tensors);
        qn_graph_free(&graph);
        qn_source_close(source);
    }
}

static void check_weights(const Source *source, const GgufTensor *t) {
    enum { ROWS = 4, MAX_COLS = 3072 };
    static float stored[ROWS * MAX_COLS], alone[MAX_COLS], values[ROWS * MAX_COLS];
    const size_t n = ROWS * t->dims[0], row_size = type_bytes(t->type, t->dims[0]);
    qn_source_read(source, t, 5, ROWS, stored);
    qn_source_read(source, t, 7, 1, alone);
    assert_memory_equal((uint8_t *)stored + 2 * row_size, alone, row_size);

    double sum = 0, squares = 0;
    qn_decode(t->type, values, stored, n);
    for (size_t i = 0; i < n; i++) {
        assert_true(values[i] == 0 || isnormal(values[i]));
        sum += values[i];
        squares += values[i] * values[i];
    }
    const double mean = sum / (double)n, rms = sqrt(squares / (double)n);
    if (rms < 0.01 || rms > 0.06 || fabs(mean) > 0.6 * rms)
        fail_msg("%s: mean %g, RMS %g", t->type->name, mean, rms);
}

TEST(random_weights_are_of_a_usual_size_in_every_preset) {
    for (const Preset *preset = qn_presets; preset->name; preset++) {
        Source *source;
        bool seen[N_TYPE_IDS] = {0};
        assert_ok(qn_source_shape(&source, "qwen3-0.6b", preset->name, &err));
        const Gguf *gguf = qn_source_gguf(source);
        for (const GgufTensor *t = gguf->tensors; t < gguf->tensors + gguf->n_tensors; t++) {
            if (t->n_dims == 1 || seen[t->type->id]) continue;
            seen[t->type->id] = true;
            check_weights(source, t);
        }
        assert_true(seen[preset->base]);
        qn_source_close(source);
    }
}

TEST(recurrent_states_of_a_shape_fade) {
    Source *source;
    float rates[16];
    assert_ok(qn_source_shape(&source, "qwen3.5-0.8b", "Q8_0", &err));
    const GgufTensor *t = qn_gguf_tensor(qn_source_gguf(source), "blk.0.ssm_a");
    assert_int_equal(t->size, sizeof(rates));
    qn_source_read(source, t, 0, 1, rates);
    for (size_t i = 0; i < COUNT(rates); i++) assert_true(rates[i] < 0 && rates[i] > -0.1f);
    qn_source_close(source);
}

TEST(a_shape_in_iq3_xxs_has_the_mixture_that_an_imatrix_gives) {
    Source *source;
    assert_ok(qn_source_shape(&source, "llama-0.2b", "IQ3_XXS", &err));
    const GgufTensor *down = qn_gguf_tensor(qn_source_gguf(source), "blk.3.ffn_down.weight");
    assert_int_equal(down->type->id, TYPE_IQ3_XXS);
    qn_source_close(source);
}

TEST(unknown_shapes_and_presets_are_named) {
    Source *source;
    QuernError err;
    assert_int_equal(qn_source_shape(&source, "qwen9", "Q8_0", &err), QUERN_ERR_ARGUMENT);
    assert_non_null(strstr(err.message, "'qwen9' is unknown; quern has llama-1b, llama-7b"));
    assert_int_equal(qn_source_shape(&source, "llama-1b", "Q9", &err), QUERN_ERR_ARGUMENT);
    assert_non_null(strstr(err.message, "Q9"));
    assert_null(source);
}

static const char *const configs[] = {
    "{\"model_type\": \"gpt2\", \"n_inner\": 100}",
    "{\"model_type\": \"llama\", \"rope_parameters\": {\"type\": \"linear\", \"factor\": 3}}",
    "{\"model_type\": \"mistral\", \"head_dim\": 64, \"rope_theta\": 1e6}",
    "{\"model_type\": \"qwen2\", \"use_sliding_window\": true, \"max_window_layers\": 3}",
    ("{\"model_type\": \"qwen3\", \"rope_parameters\": {\"rope_type\": \"yarn\", \"factor\": 4,"
     "\"beta_fast\": 16, \"beta_slow\": 2, \"truncate\": false, \"attention_factor\": 1.5}}"),
    "{\"model_type\": \"mixtral\"}",
    "{\"model_type\": \"qwen3_moe\"}",
    "{\"model_type\": \"qwen3_5\", \"num_hidden_layers\": 3}",
    ("{\"model_type\": \"qwen3_5_moe\", \"num_hidden_layers\": 2,"
     "\"layer_types\": [\"full_attention\", \"linear_attention\"]}"),
    "{\"model_type\": \"phi3\", \"partial_rotary_factor\": 0.75, \"sliding_window\": 9}",
    "{\"model_type\": \"apertus\"}",
    "{\"model_type\": \"gpt_oss\"}",
    "{\"model_type\": \"gpt_oss\", \"rope_parameters\": {\"type\": \"yarn\", \"factor\": 2}}",
    "{\"model_type\": \"gemma3\", \"query_pre_attn_scalar\": 168}",
    "{\"model_type\": \"gemma3\", \"sliding_window_pattern\": 1}",
    ("{\"model_type\": \"gemma4\", \"num_kv_shared_layers\": 9, \"use_double_wide_mlp\": true,"
     "\"attention_k_eq_v\": true, \"num_global_key_value_heads\": 2}"),
    "{\"model_type\": \"falcon_mamba\", \"mixer_rms_eps\": 1e-3}",
};

static void write_keys(Gguf *gguf, Hyper *h, const char *text) {
    json_t *config = json_loads(text, 0, NULL);
    assert_ok(qn_hyper_from_config(h, config, &err));
    assert_ok(qn_hyper_write(h, gguf, &err));
    const int64_t dims[] = {h->width, h->vocab};
    assert_ok(qn_gguf_add_tensor(gguf, "token_embd.weight", qn_type(TYPE_F16), 2, dims, &err));
    json_decref(config);
}

/* Loading always goes through the keys, so a row that is written wrongly would change a model. */
TEST(every_setting_survives_the_keys) {
    for (size_t i = 0; i < COUNT(configs); i++) {
        Gguf gguf = {0};
        Hyper converted, loaded;
        write_keys(&gguf, &converted, configs[i]);
        assert_ok(qn_hyper_from_gguf(&loaded, &gguf, &err));
        assert_memory_equal(&loaded, &converted, FIELD(config));
        qn_gguf_close(&gguf);
    }
}

typedef QuernStatus Edit(Gguf *gguf, const char *name, double value, QuernError *err);

static QuernStatus set_count(Gguf *gguf, const char *name, double value, QuernError *err) {
    return qn_gguf_set_u32(gguf, name, (uint32_t)value, err);
}

static QuernStatus set_real(Gguf *gguf, const char *name, double value, QuernError *err) {
    return qn_gguf_set_f32(gguf, name, (float)value, err);
}

static QuernStatus set_word(Gguf *gguf, const char *name, double value, QuernError *err) {
    (void)value;
    return qn_gguf_set_string(gguf, name, "other", err);
}

static QuernStatus drop_key(Gguf *gguf, const char *name, double value, QuernError *err) {
    (void)value, (void)err;
    qn_gguf_remove(gguf, name);
    return QUERN_OK;
}

static QuernStatus add_vector(Gguf *gguf, const char *name, double value, QuernError *err) {
    return qn_gguf_add_tensor(gguf, name, qn_type(TYPE_F32), 1, &(int64_t){(int64_t)value}, err);
}

/* Makes one change to a sound model, and loads it. */
static QuernStatus load_edited(Edit *edit, const char *name, double value, QuernError *failure) {
    Source *source;
    Graph graph = {0};
    ModelInfo info;
    assert_ok(qn_source_shape(&source, "llama-1b", "Q8_0", &err));
    assert_ok(edit((Gguf *)qn_source_gguf(source), name, value, &err));
    const QuernStatus status = qn_source_graph(source, &graph, &info, failure);
    qn_graph_free(&graph);
    qn_source_close(source);
    return status;
}

TEST(faults_in_a_file_are_refused_by_name) {
    static const struct {
        Edit *edit;
        const char *name;
        double value;
        const char *message;
    } faults[] = {
        {set_word, "general.architecture", 0, "'other' is not supported; quern has apertus"},
        {drop_key, "general.architecture", 0, "general.architecture: the key is missing"},
        {set_word, "general.type", 0, "'other', not a model"},
        {drop_key, "llama.block_count", 0, "llama.block_count: the key is missing"},
        {set_word, "llama.block_count", 0, "llama.block_count: not a whole number"},
        {set_count, "llama.block_count", 17, "blk.16.attn_norm.weight: the tensor is missing"},
        {set_count, "llama.block_count", 15, "blk.15.attn_norm.weight: a llama model of 15"},
        {set_count, "llama.embedding_length", 4e9, "4000000000 is not between 1 and 1048576"},
        {set_count, "llama.feed_forward_length", 64, "[2048, 8192], but the model's settings need"},
        {set_count, "llama.attention.head_count_kv", 5, "32 heads cannot share 5"},
        {set_count, "llama.attention.value_length", 32, "keys of size 64 with values of size 32"},
        {set_count, "llama.rope.dimension_count", 66, "66 dimensions of a head of 64"},
        {set_count, "llama.expert_count", 8, "a token cannot use 0 of 8 experts"},
        {set_count, "llama.vocab_size", 9, "token_embd.weight: the shape is [2048, 128256]"},
        {set_word, "tokenizer.ggml.tokens", 0, "128256 rows for 1 tokens"},
        {set_word, "llama.rope.scaling.type", 0, "'other' is not supported"},
        {set_real, "llama.rope.freq_base", NAN, "llama.rope.freq_base: nan is not between"},
        {set_real, "llama.rope.scaling.factor", 1e-40, "rope: pair 0 has the frequency inf"},
        {add_vector, "blk.0.attn_sinks.weight", 32, "blk.0.attn_sinks.weight: a llama model"},
        {add_vector, "blk.0.attn_k.bias", 2048, "blk.0.attn_k.bias: the shape is [2048]"},
        {add_vector, "rope_freqs.weight", 4096, "rope_freqs.weight: the shape is [4096]"},
    };
    for (size_t i = 0; i < COUNT(faults); i++) {
        QuernError err = {0};
        assert_true(load_edited(faults[i].edit, faults[i].name, faults[i].value, &err));
        if (!strstr(err.message, faults[i].message))
            fail_msg("%s: %s", faults[i].name, err.message);
    }
}

static const double values[] = {0, 1, 3, 512, 0x1p20, 0x1p31, -1, 1e30, INFINITY, NAN};

/* Under the sanitizers, this shows that no value gets past the checks into an overflow. */
TEST(any_number_in_any_key_loads_or_is_refused) {
    const Family *family;
    assert_ok(qn_family_named(&family, (Text){"llama", 5}, &err));
    for (const Trait *const *trait = family->traits; *trait; trait++)
        for (const Param *p = (*trait)->params; p && (p->key || p->config); p++)
            for (size_t i = 0; p->key && i < COUNT(values); i++) {
                QuernError err = {0};
                char name[128];
                snprintf(name, sizeof(name), "llama.%.*s", (int)strcspn(p->key, "|"), p->key);
                const bool refused = load_edited(set_real, name, values[i], &err);
                assert_true(refused || (values[i] >= 0 && values[i] <= 1e31));
                assert_int_equal(refused, !strncmp(err.message, "llama-1b: ", 10));
            }
}

static void check_edited_sizes(const char *config, const Hyper *sound, const Param *p,
                               double value) {
    Gguf gguf = {0};
    Hyper h;
    char name[KEY_SIZE];
    if (!qn_param_key(name, sound, p, 0)) return;
    write_keys(&gguf, &h, config);
    assert_ok(set_real(&gguf, name, value, &err));
    if (!qn_hyper_from_gguf(&h, &gguf, NULL))
        for (Slot slot = {0}; qn_next_slot(&h, &slot) && slot.layer < 1;)
            for (int i = 0; i < slot.n_dims; i++) assert_in_range(slot.dims[i], 1, MAX_VOCAB);
    qn_gguf_close(&gguf);
}

TEST(no_number_gives_any_family_a_tensor_that_is_empty_or_huge) {
    for (size_t i = 0; i < COUNT(configs); i++) {
        Gguf gguf = {0};
        Hyper sound;
        write_keys(&gguf, &sound, configs[i]);
        for (ParamWalk w = {0}; qn_next_param(&sound, &w);)
            for (size_t j = 0; j < COUNT(values); j++)
                check_edited_sizes(configs[i], &sound, w.param, values[j]);
        qn_gguf_close(&gguf);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(shapes_have_the_published_sizes_and_use_every_tensor),
        cmocka_unit_test(random_weights_are_of_a_usual_size_in_every_preset),
        cmocka_unit_test(recurrent_states_of_a_shape_fade),
        cmocka_unit_test(a_shape_in_iq3_xxs_has_the_mixture_that_an_imatrix_gives),
        cmocka_unit_test(unknown_shapes_and_presets_are_named),
        cmocka_unit_test(every_setting_survives_the_keys),
        cmocka_unit_test(faults_in_a_file_are_refused_by_name),
        cmocka_unit_test(any_number_in_any_key_loads_or_is_refused),
        cmocka_unit_test(no_number_gives_any_family_a_tensor_that_is_empty_or_huge),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
