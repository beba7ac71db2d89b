/* Saving and restoring a slot, for every kind of state and on every device. */
#include <signal.h>
#include <sys/resource.h>
#include <zlib.h>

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
    assert_ok(qn_slot_save(s, r.slot, "slot", NULL, &report, &err));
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
        assert_ok(qn_slot_restore(s, 1, "slot", NULL, &report, &err));
        assert_int_equal(report.n_tokens, PROMPT + REPLY - 1);
        assert_int_equal(run_checked(s, model, probe(ids, lengths[i], 20), &r),
                         MIN(lengths[i], PROMPT + REPLY) - 1);
        for (int slot = 0; slot < 2; slot++) assert_ok(qn_slot_erase(s, slot, NULL, &report, &err));
    }
    assert_ok(qn_slot_save(s, 1, "empty", NULL, &report, &err));
    assert_int_equal(run_checked(s, model, probe(ids, PROMPT, 20), &r), 0);
    assert_ok(qn_slot_restore(s, r.slot, "empty", NULL, &report, &err));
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

static void assert_foreign(QuernModel *model, SchedulerParams params, const char *message) {
    Scheduler *s = scheduler_for(model, params);
    assert_refused(qn_slot_restore(s, 0, "slot", NULL, &report, &err), message);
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
    assert_ok(qn_slot_save(s, cold.slot, "slot", NULL, &report, &err));
    qn_scheduler_free(s);

    s = scheduler_for(model, small);
    assert_ok(qn_slot_restore(s, 2, "slot", NULL, &report, &err));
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
    assert_refused(qn_slot_save(s, 0, "model.gguf", NULL, &report, &err), "not replaced");
    assert_refused(qn_slot_save(s, 0, "adapter.gguf", NULL, &report, &err), "not replaced");
    qn_scheduler_free(s);
    quern_model_close(model);
    assert_foreign(adapted_model(1, 0.5f), usual, "other adapters");
    assert_foreign(adapted_model(2, 1), usual, "other adapters");
}

static void assert_bad(Scheduler *s, const void *data, size_t size, const char *message) {
    put_file("bad", data, size);
    assert_refused(qn_slot_restore(s, 0, "bad", NULL, &report, &err), message);
}

TEST(a_damaged_file_or_a_failed_save_loses_nothing) {
    int32_t ids[LONGEST];
    QuernModel *model = model_of_kind(MIXED);
    save_story(model, ids, 1);
    Scheduler *s = scheduler_for(model, (SchedulerParams){.context.sequences = 1});
    assert_ok(qn_slot_restore(s, 0, "slot", NULL, &report, &err));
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
    /* Nonsense under a right checksum: the length, floor and first page, and a token. */
    const int32_t nonsense[][2] = {{36, -1}, {36, 100}, {40, 0}, {40, 180},
                                   {44, -1}, {44, 0},   {44, 6}, {64, 20}};
    for (size_t i = 0; i < COUNT(nonsense); i++) {
        memcpy(data + nonsense[i][0], &nonsense[i][1], 4);
        memcpy(data + size - 4, &(uint32_t){crc32_z(0, data, size - 4)}, 4);
        assert_bad(s, data, size, "damaged");
        memcpy(data, file.data, size);
    }
    assert_refused(qn_slot_restore(s, 0, "absent", NULL, &report, &err), "absent");
    assert_refused(qn_slot_restore(s, 1, "slot", NULL, &report, &err), "slot 1: there are 0 to 0");

    struct rlimit usual;
    signal(SIGXFSZ, SIG_IGN);
    getrlimit(RLIMIT_FSIZE, &usual);
    setrlimit(RLIMIT_FSIZE, &(struct rlimit){size / 2, usual.rlim_max});
    const QuernStatus status = qn_slot_save(s, 0, "slot", NULL, &report, NULL);
    setrlimit(RLIMIT_FSIZE, &usual);
    assert_int_equal(status, QUERN_ERR_IO);
    assert_int_equal(visit_files(false), 2);

    Result r;
    assert_int_equal(run_checked(s, model, probe(ids, PROMPT + REPLY, 5), &r), PROMPT + REPLY - 1);
    assert_ok(qn_slot_restore(s, 0, "slot", NULL, &report, &err));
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
        SCRATCH_TEST(gpus_restore_their_own_files_and_the_cpu_refuses_those),
        SCRATCH_TEST(a_file_from_other_weights_or_settings_is_refused_by_cause),
        SCRATCH_TEST(a_damaged_file_or_a_failed_save_loses_nothing),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
