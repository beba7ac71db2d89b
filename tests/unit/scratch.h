/* An empty working folder for each test, and whole files in it. */
#pragma once

#include <dirent.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/file.h"
#include "check.h"

#define SCRATCH_TEST(name) cmocka_unit_test_setup_teardown(name, enter_scratch, leave_scratch)

/* `call` must report to a QuernError named `err`, and its message must hold `text`. */
#define assert_refused(call, text)                                                                 \
    do {                                                                                           \
        QuernError err = {0};                                                                      \
        assert_int_not_equal(call, QUERN_OK);                                                      \
        if (!strstr(err.message, text)) fail_msg("'%s' lacks '%s'", err.message, text);            \
    } while (0)

/* Counts the working folder's files, or counts and removes them. */
static inline int visit_files(bool remove) {
    DIR *dir = opendir(".");
    int count = 0;
    for (const struct dirent *entry; dir && (entry = readdir(dir));) {
        if (!strcmp(entry->d_name, ".") || !strcmp(entry->d_name, "..")) continue;
        if (remove) unlink(entry->d_name);
        count++;
    }
    if (dir) closedir(dir);
    return count;
}

static inline int enter_scratch(void **state) {
    static char folder[PATH_MAX];
    const char *base = getenv("TMPDIR");
    *state = folder;
    return qn_path(folder, NULL, "%s/quern-test-XXXXXX", base ? base : "/tmp") ||
           !mkdtemp(folder) || chdir(folder);
}

static inline int leave_scratch(void **state) {
    visit_files(true);
    return chdir("/") || rmdir(*state);
}

static inline void put_file(const char *name, const void *data, size_t size) {
    FILE *file = fopen(name, "w");
    assert_non_null(file);
    assert_int_equal(fwrite(data, 1, size, file), size);
    assert_int_equal(fclose(file), 0);
}

static inline void put_text(const char *name, const char *text) {
    put_file(name, text, strlen(text));
}

static inline void assert_file_holds(const char *name, const char *text) {
    MappedFile file;
    assert_ok(qn_file_map(&file, name, &err));
    assert_int_equal(file.size, strlen(text));
    assert_memory_equal(file.data, text, file.size);
    qn_file_unmap(&file);
}
