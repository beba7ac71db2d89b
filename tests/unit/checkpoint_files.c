/* JSON and safetensors. In the literals here, ' stands for ". */
#include "format/json.h"
#include "format/safetensors.h"
#include "scratch.h"

#define TENSOR(name, dtype, shape, start, end)                                                     \
    "'" name "':{'dtype':'" dtype "','shape':[" shape "],'data_offsets':[" #start "," #end "]}"

static const char payload[] = "0123456789abcdef";

static size_t requote(char *out, const char *text) {
    size_t size = 0;
    for (; text[size]; size++) out[size] = text[size] == '\'' ? '"' : text[size];
    return size;
}

static void put_json(const char *name, const char *text) {
    char bytes[512];
    put_file(name, bytes, requote(bytes, text));
}

static size_t put_tensors(const char *name, const char *header) {
    char bytes[512];
    const uint64_t length = requote(bytes + 8, header);
    memcpy(bytes, &length, 8);
    memcpy(bytes + 8 + length, payload, sizeof(payload));
    put_file(name, bytes, 8 + length + 16);
    return 8 + length + 16;
}

TEST(json_reads_as_people_save_it) {
    json_t *json;
    int64_t value;
    put_json("a.json", "\xef\xbb\xbf{\r\n'n': 7,\r\n'big': 1000000000000000019884624838656,\r\n"
                       "'half': 0.5, 'zero': 'a\\u0000b'}\r\n");
    assert_ok(qn_json_load_optional(&json, ".", "a.json", &err));
    assert_true(qn_json_int(json_object_get(json, "n"), &value) && value == 7);
    assert_true(json_number_value(json_object_get(json, "big")) == 1e30);
    assert_false(qn_json_int(json_object_get(json, "big"), &value) ||
                 qn_json_int(json_object_get(json, "half"), &value) || qn_json_int(NULL, &value));
    assert_int_equal(json_string_length(json_object_get(json, "zero")), 3);
    json_decref(json);
    assert_ok(qn_json_load_optional(&json, ".", "b.json", &err));
    assert_null(json);
}

TEST(bad_json_is_named_with_its_place) {
    static const char *const cases[][2] = {
        {"{\r\n'a': 1,\r\n}", "a.json: line 3"},
        {"{'a': [1, ", "incomplete JSON"},
        {"[1]", "not an object"},
        {"", "is an empty file"},
        {"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"},
        {"\xff\xfe{", "is UTF-16 text"},
    };
    json_t *json;
    for (size_t i = 0; i < COUNT(cases); i++) {
        put_json("a.json", cases[i][0]);
        assert_refused(qn_json_load(&json, "a.json", &err), cases[i][1]);
        assert_null(json);
    }
    put_json("a.json", "{");
    assert_int_equal(truncate("a.json", JSON_MAX_BYTES + 1), 0);
    assert_refused(qn_json_load(&json, "a.json", &err), "the limit is");
    assert_int_equal(symlink("gone", "b.json"), 0);
    assert_refused(qn_json_load_optional(&json, ".", "b.json", &err), "b.json: No such file");
}

TEST(other_dtypes_are_listed_and_refused_only_on_use) {
    Safetensors set;
    put_tensors(SAFE_SINGLE_NAME, "{'__metadata__':{'format':'pt'},"
                                  "'w':{'dtype':'BF16','shape':[1,4],'data_offsets':[8,16]},"
                                  "'mask':{'dtype':'U8','shape':[8],'data_offsets':[0,8]}}  ");
    assert_ok(qn_safetensors_open(&set, ".", &err));
    const SafeTensor *w = qn_safetensors_find(&set, "w");
    assert_true(set.n_tensors == 2 && w->type->id == TYPE_BF16 && w->shape[1] == 4);
    assert_memory_equal(w->data, payload + 8, 8);
    assert_ok(qn_safetensors_usable(w, &err));
    assert_refused(qn_safetensors_usable(qn_safetensors_find(&set, "mask"), &err),
                   "'mask': has the dtype U8");
    assert_null(qn_safetensors_find(&set, "x"));
    qn_safetensors_close(&set);
}

TEST(only_the_index_counts) {
    Safetensors set;
    put_tensors(SAFE_SINGLE_NAME, "{" TENSOR("stray", "F32", "4", 0, 16) "}");
    put_tensors("x y", "{" TENSOR("a", "F32", "2", 0, 8) "," TENSOR("b", "F32", "2", 8, 16) "}");
    put_tensors("z", "{" TENSOR("b", "F16", "8", 0, 16) "}");
    put_json(SAFE_INDEX_NAME, "{'weight_map':{'b':'z','a':'x y'}}");
    assert_ok(qn_safetensors_open(&set, ".", &err));
    assert_true(set.n_tensors == 2 && set.n_files == 3);
    assert_string_equal(qn_safetensors_find(&set, "b")->dtype, "F16");
    qn_safetensors_close(&set);

    static const char *const cases[][2] = {
        {"{'weight_map':{'a':'z'}}", "z: lacks tensor 'a'"},
        {"{'weight_map':{'a':'gone'}}", "gone: No such file"},
        {"{'weight_map':{'a':'../z'}}", "'a' names no file in the folder"},
        {"{}", "has no weight_map"},
    };
    for (size_t i = 0; i < COUNT(cases); i++) {
        put_json(SAFE_INDEX_NAME, cases[i][0]);
        assert_refused(qn_safetensors_open(&set, ".", &err), cases[i][1]);
    }
}

TEST(bad_safetensors_are_refused_by_name) {
    static const char *const cases[][2] = {
        {"{" TENSOR("w", "F32", "3", 0, 16) "}", "'w' has 16 bytes for 3 values"},
        {"{" TENSOR("w", "F32", "4294967296,4294967296", 0, 0) "}", "'w' has an impossible shape"},
        {"{" TENSOR("w", "F32", "-4", 0, 16) "}", "'w' has an impossible shape"},
        {"{" TENSOR("w", "F32", "4", 16, 0) "}", "'w' lacks a valid"},
        {"{" TENSOR("w", "F32", "1,1,1,1,1,1,1,1,4", 0, 16) "}", "at most 8 dimensions"},
        {"{" TENSOR("w", "F32", "2", 0, 8) "," TENSOR("w", "F32", "2", 8, 16) "}", "\"w\""},
        {"[]", "is not a safetensors file"},
    };
    Safetensors set;
    for (size_t i = 0; i < COUNT(cases); i++) {
        put_tensors(SAFE_SINGLE_NAME, cases[i][0]);
        assert_refused(qn_safetensors_open(&set, ".", &err), cases[i][1]);
    }
    off_t size = (off_t)put_tensors(SAFE_SINGLE_NAME, "{" TENSOR("w", "F32", "4", 0, 16) "}");
    while (--size) {
        assert_int_equal(truncate(SAFE_SINGLE_NAME, size), 0);
        assert_refused(qn_safetensors_open(&set, ".", &err), "incomplete: it has");
    }
}

TEST(a_folder_without_weights_says_what_it_has) {
    Safetensors set;
    assert_refused(qn_safetensors_open(&set, "gone", &err), "gone: No such file");
    assert_refused(qn_safetensors_open(&set, ".", &err), "has no model.safetensors");
    put_text("pytorch_model.bin", "PK");
    assert_refused(qn_safetensors_open(&set, ".", &err), "only pytorch_model.bin");
    put_text("model-00001-of-00002.safetensors", "");
    assert_refused(qn_safetensors_open(&set, ".", &err), "has shards, but no");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        SCRATCH_TEST(json_reads_as_people_save_it),
        SCRATCH_TEST(bad_json_is_named_with_its_place),
        SCRATCH_TEST(other_dtypes_are_listed_and_refused_only_on_use),
        SCRATCH_TEST(only_the_index_counts),
        SCRATCH_TEST(bad_safetensors_are_refused_by_name),
        SCRATCH_TEST(a_folder_without_weights_says_what_it_has),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
