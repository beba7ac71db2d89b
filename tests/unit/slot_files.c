/* Saving and restoring a slot, for every kind of state and on every device. */
#include <signal.h>
#include <sys/resource.h>
#include <zlib.h>

#include "run/state_file.h"
#include "served.h"

enum { PROMPT = 150, REPLY = 30 };

static SlotReport report;

/* Leaves in `ids` all that the slot holds, and one token more. */
static void save_story(QuernModel *model, int32_t *ids, uint64_t seed) {
    const SchedulerParams params = {.drafting = {.lookup = true, .least = 5, .most = 15}};
    Scheduler *s = scheduler_for(model, params);
    random_ids(ids, LONGEST, &seed);
    const Result r = run(s, probe(ids, PROMPT, REPLY));
    memcpy(ids + PROMPT, r.tokens, REPLY * sizeof(int32_t));
    assert_ok(qn_slot_save(s, AT(r.slot, "slot"), &report, &err));
    assert_int_equal(report.n_tokens, PROMPT + REPLY - 1);
    qn_scheduler_free(s);
}

static void check_round_trip(QuernModel *saver, QuernModel *model, uint64_t seed) {
    int32_t ids[LONGEST], other[LONGEST];
    save_story(saver, ids, seed++);
    Scheduler *s = scheduler_for(model, (SchedulerParams){.context.sequences = 2});
    random_ids(other, LONGEST, &seed);
    other[0] = ids[0] ^ 1;
    const int lengths[] = {PROMPT + REPLY, PROMPT + REPLY - 10, PROMPT + REPLY + 50};
    Result r;
    for (size_t i = 0; i < COUNT(lengths); i++) {
        run(s, probe(other, LONGEST, 0)); /* so that restoring has to evict */
        assert_ok(qn_slot_restore(s, AT(1, "slot"), &report, &err));
        assert_int_equal(report.n_tokens, PROMPT + REPLY - 1);
        assert_int_equal(run_checked(s, model, probe(ids, lengths[i], 20), &r),
                         MIN(lengths[i], PROMPT + REPLY) - 1);
        for (int slot = 0; slot < 2; slot++)
            assert_ok(qn_slot_erase(s, AT(slot, NULL), &report, &err));
    }
    assert_ok(qn_slot_save(s, AT(1, "empty"), &report, &err));
    assert_int_equal(run_checked(s, model, probe(ids, PROMPT, 20), &r), 0);
    assert_ok(qn_slot_restore(s, AT(r.slot, "empty"), &report, &err));
    assert_int_equal(qn_scheduler_stats(s).pages_used, 0);
    qn_scheduler_free(s);
}

TEST(a_restored_slot_goes_on_with_the_same_bits_on_any_instruction_set) {
    for (int kinds = FULL; kinds <= MIXED; kinds++) {
        QuernModel *model = model_of_kind(kinds);
        QuernModel *saver = kinds ? stateful_model(kinds, "scalar") : qn_model_retain(model);
        check_round_trip(saver, model, kinds);
        quern_model_close(saver);
        quern_model_close(model);
    }
}

static bool same_bytes(const char *a, const char *b) {
    MappedFile x, y;
    assert_ok(qn_file_map(&x, a, &err));
    assert_ok(qn_file_map(&y, b, &err));
    const bool same = text_equal(text_at(x.data, x.size), text_at(y.data, y.size));
    qn_file_unmap(&x);
    qn_file_unmap(&y);
    return same;
}

static void erase_all(Scheduler *s) {
    for (int slot = 0; slot < qn_scheduler_info(s)->slots; slot++)
        assert_ok(qn_slot_erase(s, AT(slot, NULL), &report, &err));
}

/* Leaves another text in every page and recurrent slot that the next will use. */
static void soil(Scheduler *s, uint64_t seed) {
    int32_t ids[LONGEST];
    random_ids(ids, LONGEST, &seed);
    for (int length = LONGEST - 1; length > 20; length /= 2)
        run(s, probe(ids + length, LONGEST - length, 0));
    erase_all(s);
}

TEST(a_file_depends_on_no_earlier_text_and_goes_on_with_the_same_bits) {
    static const char *const types[] = {"f16", "q8_0", "f32", "q4_0"};
    uint64_t seed = 5;
    for (int round = 0; round < 48; round++) {
        QuernModel *model = model_of_kind(round % (MIXED + 1));
        const SchedulerParams params = {.context = {.sequences = 1,
                                                    .key_type = types[round / 3 % 4],
                                                    .value_type = types[round / 12]}};
        int32_t ids[LONGEST];
        random_ids(ids, LONGEST, &seed);
        const int length = 1 + (int)random_below(&seed, round < 12 ? 20 : 150);
        const int n_predict = (int)random_below(&seed, 50);
        Result whole;
        for (int soiled = 0; soiled < 2; soiled++) {
            Scheduler *s = scheduler_for(model, params);
            if (soiled) soil(s, seed);
            whole = run(s, probe(ids, length, n_predict));
            memcpy(ids + length, whole.tokens, n_predict * sizeof(int32_t));
            assert_ok(qn_slot_save(s, AT(0, soiled ? "soiled" : "clean"), &report, &err));
            qn_scheduler_free(s);
        }
        assert_true(same_bytes("clean", "soiled"));

        Scheduler *s = scheduler_for(model, params);
        CompletionRequest next =
            probe(ids, MAX(length + n_predict - (int)random_below(&seed, 16), 1), 5);
        soil(s, seed);
        assert_ok(qn_slot_restore(s, AT(0, "clean"), &report, &err));
        assert_ok(qn_slot_save(s, AT(0, "again"), &report, &err));
        assert_true(same_bytes("clean", "again"));
        const Result warm = run(s, next);
        next.cold = true;
        whole = run(s, next);
        assert_int_equal(warm.timings.n_prompt, 1);
        assert_same(&warm, &whole);
        qn_scheduler_free(s);
        quern_model_close(model);
    }
}

/* Rejected drafts are cut off like this. Neither cut passes a multiple of ROLLBACK. */
TEST(a_file_holds_nothing_of_tokens_that_were_cut_off) {
    for (int kinds = FULL; kinds <= MIXED; kinds++) {
        const QuernContextParams params = {.length = LONGEST, .threads = 1, .rollback = true};
        QuernContext *ctx = context_for(model_of_kind(kinds), params);
        int32_t ids[111];
        random_ids(ids, COUNT(ids), &(uint64_t){1});
        for (int n_cut = 0; n_cut <= 12; n_cut += 12) {
            OutputFile *file;
            size_t size;
            quern_sequence_drop(ctx, 0);
            assert_ok(quern_eval(ctx, &(QuernBatch){.n_rows = 99 + n_cut, .tokens = ids}, &err));
            assert_int_equal(quern_sequence_cut(ctx, 0, 99), 99);
            assert_ok(qn_state_create(&file, n_cut ? "cut" : "whole", &err));
            assert_ok(qn_state_write(ctx, &(SavedSequence){0, 99}, 1, ids, NULL,
                                     &(StateIdentity){0}, file, &size, &err));
            assert_ok(qn_output_commit(file, &err));
            qn_output_close(file);
        }
        assert_true(same_bytes("cut", "whole"));
        quern_context_free(ctx);
    }
}

/* Templates rewrite the replies, and the last few tokens of the prompt before each. */
TEST(a_restored_chat_reuses_as_much_as_one_that_never_left) {
    enum { TURN = 70, REWRITTEN = 3, TURNS = 3 };
    for (int kinds = SLIDING; kinds <= MIXED; kinds++) {
        QuernModel *model = model_of_kind(kinds);
        int32_t ids[LONGEST], asked[LONGEST];
        random_ids(ids, LONGEST, &(uint64_t){kinds});
        Scheduler *stays = scheduler_for(model, (SchedulerParams){.context.length = 4 * LONGEST});
        for (int turn = 1; turn <= TURNS; turn++) {
            memcpy(asked, ids, sizeof(ids));
            asked[turn * TURN - REWRITTEN] ^= 1;
            CompletionRequest prompt = probe(asked, turn * TURN, 90);
            prompt.pinned = true;
            run(stays, prompt);
        }
        assert_ok(qn_slot_save(stays, AT(0, "slot"), &report, &err));

        /* The next turn, and then each earlier one anew. With one slot there are two spares. */
        for (int turn = TURNS; turn > 0; turn--) {
            memcpy(asked, ids, sizeof(ids));
            asked[turn * TURN - REWRITTEN] = (ids[turn * TURN - REWRITTEN] + 2) % VOCAB;
            const CompletionRequest prompt = probe(asked, turn * TURN + 20, 4);
            Result r;
            const int32_t reused = run_checked(stays, model, prompt, &r);
            assert_int_equal(reused, turn * TURN - REWRITTEN);
            for (int slots = 1; slots <= 4; slots += 3) {
                Scheduler *s = scheduler_for(model, (SchedulerParams){.context.sequences = slots});
                soil(s, turn);
                assert_ok(qn_slot_restore(s, AT(0, "slot"), &report, &err));
                assert_int_equal(run_checked(s, model, prompt, &r), slots + turn > 2 ? reused : 0);
                erase_all(s);
                assert_int_equal(qn_scheduler_stats(s).pages_used, 0);
                qn_scheduler_free(s);
            }
        }
        qn_scheduler_free(stays);
        quern_model_close(model);
    }
}

static void assert_foreign(QuernModel *model, SchedulerParams params, const char *message) {
    Scheduler *s = scheduler_for(model, params);
    assert_refused(qn_slot_restore(s, AT(0, "slot"), &report, &err), message);
    qn_scheduler_free(s);
    quern_model_close(model);
}

/* Small passes stay within the 16 rows for which a GPU's bits are the same. */
static void check_device(const char *name, int layers) {
    QuernModel *cpu = model_of_kind(FULL), *model;
    const QuernModelParams params = {.device = name, .gpu_layers = layers};
    assert_ok(quern_model_open(&model, "model.gguf", &params, &err));
    const SchedulerParams small = {.context.pass_rows = 16};
    Scheduler *s = scheduler_for(model, small);
    int32_t ids[70];
    random_ids(ids, COUNT(ids), &(uint64_t){1});
    const Result cold = run(s, probe(ids, COUNT(ids), 3));
    assert_ok(qn_slot_save(s, AT(cold.slot, "slot"), &report, &err));
    qn_scheduler_free(s);

    s = scheduler_for(model, small);
    assert_ok(qn_slot_restore(s, AT(2, "slot"), &report, &err));
    const Result warm = run(s, probe(ids, COUNT(ids), 3));
    assert_int_equal(warm.timings.n_prompt, 1);
    assert_same(&warm, &cold);
    qn_scheduler_free(s);
    quern_model_close(model);
    assert_foreign(cpu, small, "other back ends");
}

/* Software that imitates a GPU takes seconds to compile its shaders. */
static bool next_device(int *index, DeviceInfo *info) {
    while (qn_device_info(++*index, info))
        if (info->is_gpu || getenv("QUERN_TEST_FULL")) return true;
    return false;
}

TEST(gpus_restore_their_own_files_and_the_cpu_refuses_those) {
    DeviceInfo info;
    for (int index = 0; next_device(&index, &info);)
        for (int layers = 1; layers <= 2; layers++) check_device(info.name, layers);
}

/* Sizes that are not whole spans, so that there is padding. */
static const char *const ODD_MODELS[] = {
    TINY_LLAMA(", \"head_dim\": 48"),
    "{\"model_type\": \"rwkv7\", \"vocab_size\": 20, \"hidden_size\": 20,"
    "\"num_hidden_layers\": 2, \"head_dim\": 10}",
    "{\"model_type\": \"rwkv6qwen2\", " TINY_SIZES "}",
    "{\"model_type\": \"mamba\", \"vocab_size\": 20, \"hidden_size\": 20,"
    "\"intermediate_size\": 40, \"num_hidden_layers\": 1, \"state_size\": 5}",
    "{\"model_type\": \"qwen3_5_text\", " TINY_SIZES ", \"num_key_value_heads\": 1,"
    "\"head_dim\": 64, \"full_attention_interval\": 2, \"linear_num_key_heads\": 1,"
    "\"linear_num_value_heads\": 2, \"linear_key_head_dim\": 20, \"linear_value_head_dim\": 20}",
    "{\"model_type\": \"nemotron_h\", " TINY_SIZES ", \"hybrid_override_pattern\": \"M-\","
    "\"num_key_value_heads\": 1, \"mamba_num_heads\": 4, \"mamba_head_dim\": 10,"
    "\"n_groups\": 2, \"ssm_state_size\": 5}",
    "{\"model_type\": \"lfm2\", " TINY_SIZES ", \"num_key_value_heads\": 1,"
    "\"full_attn_idxs\": [1]}",
};

static void check_scrubbing(const char *device, const char *config, const char *type) {
    QuernModel *model;
    quern_model_close(tiny_model(config, 1));
    assert_ok(quern_model_open(&model, "model.gguf", &(QuernModelParams){.device = device}, &err));
    const SchedulerParams params = {
        .context = {.sequences = 1, .pass_rows = 16, .key_type = type, .value_type = type}};
    Scheduler *s = scheduler_for(model, params);
    int32_t ids[3][64];
    random_ids(*ids, 3 * 64, &(uint64_t){2});
    Result cold;
    for (int i = 1; i < 3; i++) {
        run(s, probe(ids[i], 48, 0));
        erase_all(s);
        cold = run(s, probe(*ids, 39, 2));
        assert_ok(qn_slot_save(s, AT(0, i == 1 ? "first" : "second"), &report, &err));
        erase_all(s);
    }
    assert_true(same_bytes("first", "second"));
    assert_ok(qn_slot_restore(s, AT(0, "first"), &report, &err));
    const Result warm = run(s, probe(*ids, 39, 2));
    assert_int_equal(warm.timings.n_prompt, 1);
    assert_same(&warm, &cold);
    qn_scheduler_free(s);
    quern_model_close(model);
}

static void check_odd_models(const char *device) {
    for (size_t i = 0; i < COUNT(ODD_MODELS); i++) check_scrubbing(device, ODD_MODELS[i], "f16");
    check_scrubbing(device, *ODD_MODELS, "q8_0");
    check_scrubbing(device, *ODD_MODELS, "f32");
}

TEST(padded_heads_and_states_keep_nothing_of_an_earlier_text) {
    check_odd_models("cpu");
    check_scrubbing("cpu", *ODD_MODELS, "q4_0");
}

TEST(gpus_save_nothing_of_an_earlier_text) {
    DeviceInfo info;
    for (int index = 0; next_device(&index, &info);) check_odd_models(info.name);
}

static QuernModel *adapted_model(uint64_t seed, float scale) {
    Gguf gguf = {0};
    assert_ok(qn_gguf_set_string(&gguf, "general.architecture", "llama", &err));
    assert_ok(qn_gguf_set_string(&gguf, "general.type", "adapter", &err));
    assert_ok(qn_gguf_set_string(&gguf, "adapter.type", "lora", &err));
    const WeightType *f32 = qn_type(TYPE_F32);
    const int64_t down[] = {32, 4}, up[] = {4, 32};
    assert_ok(qn_gguf_add_tensor(&gguf, "blk.1.attn_v.weight.lora_a", f32, 2, down, &err));
    assert_ok(qn_gguf_add_tensor(&gguf, "blk.1.attn_v.weight.lora_b", f32, 2, up, &err));
    write_random(&gguf, "adapter.gguf", seed);
    QuernModel *model;
    const QuernModelParams params = {.adapters = &(QuernAdapter){"adapter.gguf", scale},
                                     .n_adapters = 1};
    assert_ok(quern_model_open(&model, "model.gguf", &params, &err));
    return model;
}

TEST(a_file_from_other_weights_or_settings_is_refused_by_cause) {
    const SchedulerParams usual = {0};
    int32_t ids[LONGEST];
    QuernModel *model = model_of_kind(FULL);
    save_story(model, ids, 1);
    assert_foreign(adapted_model(1, 1), usual, "other adapters");
    assert_foreign(qn_model_retain(model), (SchedulerParams){.context.value_type = "q8_0"},
                   "keys and f16 values, but the cache has f16 and q8_0");
    assert_foreign(model, (SchedulerParams){.context.length = 100},
                   "slot: its 179 tokens exceed the context of 100");
    assert_foreign(tiny_model(TINY_LLAMA(""), 2), usual, "another model");
    assert_foreign(tiny_model(TINY_LLAMA(", \"rms_norm_eps\": 0.01"), 1), usual, "another model");

    model = adapted_model(1, 1);
    check_round_trip(model, model, 2);
    Scheduler *s = scheduler_for(model, usual);
    assert_refused(qn_slot_save(s, AT(0, "model.gguf"), &report, &err), "not replaced");
    assert_refused(qn_slot_save(s, AT(0, "adapter.gguf"), &report, &err), "not replaced");
    qn_scheduler_free(s);
    quern_model_close(model);
    assert_foreign(adapted_model(1, 0.5f), usual, "other adapters");
    assert_foreign(adapted_model(2, 1), usual, "other adapters");
}

static void assert_bad(Scheduler *s, const void *data, size_t size, const char *message) {
    put_file("bad", data, size);
    assert_refused(qn_slot_restore(s, AT(0, "bad"), &report, &err), message);
}

TEST(a_damaged_file_or_a_failed_save_loses_nothing) {
    int32_t ids[LONGEST];
    QuernModel *model = model_of_kind(MIXED);
    save_story(model, ids, 1);
    Scheduler *s = scheduler_for(model, (SchedulerParams){.context.sequences = 1});
    assert_ok(qn_slot_restore(s, AT(0, "slot"), &report, &err));
    MappedFile file;
    assert_ok(qn_file_map(&file, "slot", &err));
    const size_t size = file.size;
    assert_int_equal(report.n_bytes, size);
    uint8_t *data = memcpy(calloc(1, size + 1), file.data, size);

    assert_bad(s, data, 0, "bad: the file is empty");
    assert_bad(s, "GGUF", 4, "not a cache that quern saved");
    assert_bad(s, data, size + 1, "damaged");
    for (size_t at = 1; at < size; at += 1 + at / 4) assert_bad(s, data, at, "incomplete");
    for (size_t at = 8; at < size; at += 1 + at / 16) {
        data[at] ^= 0x10;
        assert_bad(s, data, size, at < 12 ? "version" : at / 8 == 7 ? "header says" : "checksum");
        data[at] ^= 0x10;
    }
    /* Nonsense under a right checksum: the length, floor, first page and rope factors, and a token;
     * then the number of checkpoints, and the same four of the one that there is. */
    enum { MORE = 64 + 4 * (PROMPT + REPLY - 1) };
    assert_int_equal(data[MORE], 1);
    const int32_t nonsense[][2] = {{36, -1},        {36, 100},       {40, 0},       {40, 180},
                                   {44, -1},        {44, 0},         {44, 6},       {52, 1},
                                   {64, 20},        {MORE, 0},       {MORE, 2},     {MORE, -1},
                                   {MORE + 4, 0},   {MORE + 4, 180}, {MORE + 8, 0}, {MORE + 8, 151},
                                   {MORE + 12, -1}, {MORE + 12, 5},  {MORE + 20, 1}};
    for (size_t i = 0; i < COUNT(nonsense); i++) {
        memcpy(data + nonsense[i][0], &nonsense[i][1], 4);
        memcpy(data + size - 4, &(uint32_t){crc32_z(0, data, size - 4)}, 4);
        assert_bad(s, data, size, "damaged");
        memcpy(data, file.data, size);
    }
    assert_refused(qn_slot_restore(s, AT(0, "absent"), &report, &err), "absent");
    assert_refused(qn_slot_restore(s, AT(1, "slot"), &report, &err), "slot 1: there are 0 to 0");

    struct rlimit usual;
    signal(SIGXFSZ, SIG_IGN);
    getrlimit(RLIMIT_FSIZE, &usual);
    setrlimit(RLIMIT_FSIZE, &(struct rlimit){size / 2, usual.rlim_max});
    const QuernStatus status = qn_slot_save(s, AT(0, "slot"), &report, NULL);
    setrlimit(RLIMIT_FSIZE, &usual);
    assert_int_equal(status, QUERN_ERR_IO);
    assert_int_equal(visit_files(false), 2);

    Result r;
    assert_int_equal(run_checked(s, model, probe(ids, PROMPT + REPLY, 5), &r), PROMPT + REPLY - 1);
    assert_ok(qn_slot_restore(s, AT(0, "slot"), &report, &err));
    free(data);
    qn_file_unmap(&file);
    qn_scheduler_free(s);
    quern_model_close(model);
}

int main(void) {
    /* cmocka reports skip() as a failure in TAP. The build with emulated CUDA always has a device.
     */
    if (!next_device(&(int){0}, &(DeviceInfo){0})) cmocka_set_skip_filter("gpus_*");
    const struct CMUnitTest tests[] = {
        SCRATCH_TEST(a_restored_slot_goes_on_with_the_same_bits_on_any_instruction_set),
        SCRATCH_TEST(a_file_depends_on_no_earlier_text_and_goes_on_with_the_same_bits),
        SCRATCH_TEST(a_file_holds_nothing_of_tokens_that_were_cut_off),
        SCRATCH_TEST(a_restored_chat_reuses_as_much_as_one_that_never_left),
        SCRATCH_TEST(gpus_save_nothing_of_an_earlier_text),
        SCRATCH_TEST(gpus_restore_their_own_files_and_the_cpu_refuses_those),
        SCRATCH_TEST(padded_heads_and_states_keep_nothing_of_an_earlier_text),
        SCRATCH_TEST(a_file_from_other_weights_or_settings_is_refused_by_cause),
        SCRATCH_TEST(a_damaged_file_or_a_failed_save_loses_nothing),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
