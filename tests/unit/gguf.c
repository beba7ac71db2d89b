#include "format/gguf_write.h"
#include "scratch.h"

TEST(keys_are_found_after_any_edits) {
    enum { N_NAMES = 300 };
    uint32_t expected[N_NAMES] = {0}; /* 0 for an absent key */
    Gguf gguf = {0};
    uint64_t seed = 1;
    char name[16];
    for (uint32_t step = 1; step < 3000; step++) {
        const uint32_t i = random_below(&seed, N_NAMES);
        snprintf(name, sizeof(name), "key.%u", i);
        expected[i] = random_below(&seed, 3) ? step : 0;
        if (expected[i])
            assert_ok(qn_gguf_set_u32(&gguf, name, step, &err));
        else
            qn_gguf_remove(&gguf, name);
    }
    size_t present = 0;
    for (uint32_t i = 0; i < N_NAMES; i++) {
        int64_t value = 0;
        snprintf(name, sizeof(name), "key.%u", i);
        present += qn_gguf_int(qn_gguf_key(&gguf, name), 0, &value);
        assert_int_equal(value, expected[i]);
    }
    assert_int_equal(gguf.n_keys, present);
    qn_gguf_close(&gguf);
}

TEST(copies_outlive_their_source_and_replacements_keep_their_place) {
    Gguf from = {0}, to = {0};
    Text text;
    int64_t whole;
    double real;
    assert_ok(qn_gguf_set_u32(&from, "a", 1, &err));
    assert_ok(qn_gguf_set_f32(&from, "b", 2, &err));
    assert_ok(qn_gguf_set_string(&from, "a", "text", &err));
    assert_ok(qn_gguf_copy_keys(&to, &from, &err));
    qn_gguf_close(&from);
    assert_true(qn_gguf_text(&to.keys[0], 0, &text) && text.size == 4);
    assert_memory_equal(text.data, "text", 4);
    assert_true(qn_gguf_real(&to.keys[1], 0, &real) && real == 2);
    assert_false(qn_gguf_int(&to.keys[1], 0, &whole) || qn_gguf_real(&to.keys[1], 1, &real) ||
                 qn_gguf_real(&to.keys[0], 0, &real) || qn_gguf_text(NULL, 0, &text));
    qn_gguf_close(&to);
}

/* Makes "m.gguf", or shards of it, from pieces of random sizes. */
static void write_random(Gguf *gguf, uint8_t *bytes, size_t n_shards, uint64_t *seed) {
    static const TypeId types[] = {TYPE_F16, TYPE_Q8_0, TYPE_Q4_0};
    size_t total = 0, shard_tensors[4] = {0};
    const Text words[] = {{"a", 1}, {"", 0}, {"b\0c", 3}};
    assert_ok(qn_gguf_set(gguf, (GgufKey){"words", GGUF_STRING, true, 3, words}, &err));
    assert_ok(qn_gguf_set_u32(gguf, "general.alignment", 1 << random_below(seed, 8), &err));
    for (char name[] = "a"; *name < 'f'; ++*name) {
        const int64_t dims[] = {32, 1 + random_below(seed, 3)};
        assert_ok(
            qn_gguf_add_tensor(gguf, name, qn_type(types[random_below(seed, 3)]), 2, dims, &err));
        total += gguf->tensors[gguf->n_tensors - 1].size;
        shard_tensors[random_below(seed, MAX(n_shards, 1))]++;
    }
    for (size_t i = 0; i < total; i++) bytes[i] = 1 + random_below(seed, 255);

    GgufWriter *writer;
    const GgufWriteParams params = {.shard_tensors = shard_tensors, .n_shards = n_shards};
    assert_ok(qn_gguf_writer_open(&writer, gguf, "m.gguf", &params, &err));
    for (size_t at = 0, size; at < total; at += size) {
        assert_refused(qn_gguf_writer_commit(writer, &err), "bytes");
        size = random_below(seed, 300);
        size = MIN(size, total - at);
        assert_ok(qn_gguf_writer_append(writer, bytes + at, size, &err));
    }
    assert_refused(qn_gguf_writer_append(writer, bytes, 1, &err), "follow the last tensor");
    assert_ok(qn_gguf_writer_commit(writer, &err));
    qn_gguf_writer_close(writer);
}

TEST(pieces_of_any_size_read_back) {
    for (uint64_t round = 0, seed = 2; round < 20; round++) {
        Gguf gguf = {0}, read;
        uint8_t bytes[1024];
        char path[PATH_MAX] = "m.gguf";
        const size_t n_shards = round % 5;
        write_random(&gguf, bytes, n_shards, &seed);
        if (n_shards) assert_ok(qn_gguf_shard_path(path, "m", n_shards - 1, n_shards, &err));
        assert_ok(qn_gguf_open(&read, path, &err));
        assert_true(read.n_keys == 2 && read.n_tensors == 5 && read.n_files == MAX(n_shards, 1));
        if (!n_shards) assert_int_equal(read.files[0].size, qn_gguf_file_size(&gguf));
        for (size_t i = 0, at = 0; i < gguf.n_tensors; at += gguf.tensors[i++].size) {
            const GgufTensor *t = qn_gguf_tensor(&read, gguf.tensors[i].name);
            assert_int_equal(t->size, gguf.tensors[i].size);
            assert_memory_equal(t->data, bytes + at, t->size);
        }
        qn_gguf_close(&read);
        assert_ok(qn_gguf_open_keys(&read, path, &err));
        assert_true(read.n_keys == 2 && !read.n_tensors);
        qn_gguf_close(&read);
        qn_gguf_close(&gguf);
    }
}

TEST(a_changed_header_byte_is_refused_or_stays_inside_the_file) {
    Gguf gguf = {0};
    uint8_t bytes[1024], copy[4096];
    uint64_t seed = 3;
    MappedFile file;
    write_random(&gguf, bytes, 0, &seed);
    qn_gguf_close(&gguf);
    assert_ok(qn_file_map(&file, "m.gguf", &err));
    int refused = 0;
    for (int round = 0; round < 2000; round++) {
        memcpy(copy, file.data, file.size);
        copy[random_below(&seed, 320)] ^= 1 << random_below(&seed, 8);
        unlink("x.gguf");
        put_file("x.gguf", copy, file.size);
        refused += qn_gguf_open(&gguf, "x.gguf", NULL) != QUERN_OK;
        for (size_t i = 0; i < gguf.n_tensors; i++)
            assert_in_range(gguf.tensors[i].data - gguf.files->data, 24,
                            file.size - gguf.tensors[i].size);
        qn_gguf_close(&gguf);
    }
    assert_in_range(refused, 1000, 1999);
    qn_file_unmap(&file);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(keys_are_found_after_any_edits),
        cmocka_unit_test(copies_outlive_their_source_and_replacements_keep_their_place),
        SCRATCH_TEST(pieces_of_any_size_read_back),
        SCRATCH_TEST(a_changed_header_byte_is_refused_or_stays_inside_the_file),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
