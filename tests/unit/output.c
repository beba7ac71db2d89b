/* Output files under failure. The three system calls below take the place of the C library's. */
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/wait.h>

#include "base/output.h"
#include "format/gguf_write.h"
#include "format/npy.h"
#include "scratch.h"

static int calls_until_full; /* 0 for a disk that never fills */
static bool without_unnamed_files;

static bool disk_fills(void) {
    if (!calls_until_full || --calls_until_full) return false;
    errno = ENOSPC;
    return true;
}

/* Always short, as a write may be. */
ssize_t write(int fd, const void *data, size_t size) {
    return disk_fills() ? -1 : syscall(SYS_write, fd, data, MIN(size, 50));
}

int fsync(int fd) {
    return disk_fills() ? -1 : (int)syscall(SYS_fsync, fd);
}

int access(const char *path, int mode) {
    if (without_unnamed_files && !strcmp(path, "/proc/self/fd")) return -1;
    return faccessat(AT_FDCWD, path, mode, 0);
}

static QuernStatus write_shards(const Gguf *gguf, QuernError *err) {
    static const float values[6];
    const GgufWriteParams params = {.shard_tensors = (size_t[]){1, 1}, .n_shards = 2};
    GgufWriter *writer;
    QuernStatus status = qn_gguf_writer_open(&writer, gguf, "m.gguf", &params, err);
    if (!status) status = qn_gguf_writer_append(writer, values, sizeof(values), err);
    if (!status) status = qn_gguf_writer_commit(writer, err);
    qn_gguf_writer_close(writer);
    return status;
}

TEST(a_disk_that_fills_at_any_call_changes_no_shard) {
    Gguf gguf = {0}, read;
    assert_ok(qn_gguf_add_tensor(&gguf, "a", qn_type(TYPE_F32), 1, (int64_t[]){3}, &err));
    assert_ok(qn_gguf_add_tensor(&gguf, "b", qn_type(TYPE_F32), 1, (int64_t[]){3}, &err));
    for (int named = 0; named < 2; named++) {
        without_unnamed_files = named;
        visit_files(true);
        put_text("m-00001-of-00002.gguf", "old");
        int failures = 0;
        QuernError cause;
        while (calls_until_full = failures + 1, write_shards(&gguf, &cause)) {
            assert_non_null(strstr(cause.message, "-of-00002.gguf: No space left on device"));
            assert_int_equal(visit_files(false), 1);
            assert_file_holds("m-00001-of-00002.gguf", "old");
            failures++;
        }
        calls_until_full = 0;
        assert_true(failures >= 8);
        assert_int_equal(visit_files(false), 2);
        assert_ok(qn_gguf_open(&read, "m-00002-of-00002.gguf", &err));
        qn_gguf_close(&read);
    }
    without_unnamed_files = false;
    qn_gguf_close(&gguf);
}

TEST(a_killed_writer_leaves_the_old_file_and_nothing_else) {
    static const int signals[] = {SIGKILL, SIGINT, SIGTERM};
    put_text("out", "old");
    for (size_t i = 0; i < COUNT(signals); i++) {
        const pid_t child = fork();
        if (!child) {
            OutputFile *file;
            signal(signals[i], SIG_DFL);
            if (!qn_output_open(&file, "out", NULL, 0, NULL) &&
                !qn_output_write(file, "new", 3, NULL))
                raise(signals[i]);
            _exit(1);
        }
        int status;
        assert_int_equal(waitpid(child, &status, 0), child);
        assert_true(WIFSIGNALED(status) && WTERMSIG(status) == signals[i]);
#ifndef OS_LINUX /* the only system with unnamed files */
        char part[64];
        snprintf(part, sizeof(part), "quern-%d-0.part", (int)child);
        assert_int_equal(unlink(part), 0);
#endif
        assert_int_equal(visit_files(false), 1);
        assert_file_holds("out", "old");
    }
}

TEST(a_size_limit_is_an_error_and_not_a_signal) {
    struct rlimit before;
    OutputFile *file;
    assert_int_equal(getrlimit(RLIMIT_FSIZE, &before), 0);
    assert_int_equal(setrlimit(RLIMIT_FSIZE, &(struct rlimit){5, before.rlim_max}), 0);
    assert_ok(qn_output_open(&file, "out", NULL, 0, &err));
    assert_ok(qn_output_write(file, "12345", 5, &err));
    assert_refused(qn_output_write(file, "6", 1, &err), "out: File too large");
    qn_output_close(file);
    assert_int_equal(setrlimit(RLIMIT_FSIZE, &before), 0);
}

TEST(paths_that_leave_a_folder_are_recognized) {
    static const char *const inside[] = {"a", "a/b", "..a", "a../...", ".a/b"};
    static const char *const outside[] = {"", "/a", "..", "a/..", "a/../b", "./a", "a//b", "a/"};
    for (size_t i = 0; i < COUNT(inside); i++) assert_true(qn_path_stays_inside(inside[i]));
    for (size_t i = 0; i < COUNT(outside); i++) assert_false(qn_path_stays_inside(outside[i]));
}

TEST(an_npy_header_is_a_padded_python_literal) {
    static const char start[] = "\x93NUMPY\1\0\x76\0"
                                "{'descr': '<f4', 'fortran_order': False, 'shape': (2, 3, )} ";
    OutputFile *file;
    MappedFile mapped;
    assert_ok(qn_output_open(&file, "a.npy", NULL, 0, &err));
    assert_refused(qn_npy_begin(file, 2, (int64_t[]){INT64_MAX, 3}, &err), "out of range");
    assert_ok(qn_npy_begin(file, 2, (int64_t[]){2, 3}, &err));
    assert_ok(qn_output_commit(file, &err));
    qn_output_close(file);
    assert_ok(qn_file_map(&mapped, "a.npy", &err));
    assert_int_equal(mapped.size, 128);
    assert_memory_equal(mapped.data, start, sizeof(start) - 1);
    assert_int_equal(mapped.data[127], '\n');
    qn_file_unmap(&mapped);
}

TEST(a_private_file_is_so_from_the_start_whatever_it_replaces) {
    const mode_t usual = umask(0);
    for (int named = 0; named < 2; named++) {
        without_unnamed_files = named;
        put_text("a", "old");
        assert_int_equal(chmod("a", 0666), 0);
        OutputFile *file;
        struct stat info;
        char part[64];
        snprintf(part, sizeof(part), "quern-%d-0.part", (int)getpid());
        assert_ok(qn_output_open_private(&file, "a", &err));
        assert_true(!named || (!stat(part, &info) && (info.st_mode & 0777) == 0600));
        assert_ok(qn_output_commit(file, &err));
        qn_output_close(file);
        assert_true(!stat("a", &info) && (info.st_mode & 0777) == 0600);
    }
    without_unnamed_files = false;
    umask(usual);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        SCRATCH_TEST(a_disk_that_fills_at_any_call_changes_no_shard),
        SCRATCH_TEST(a_killed_writer_leaves_the_old_file_and_nothing_else),
        SCRATCH_TEST(a_size_limit_is_an_error_and_not_a_signal),
        SCRATCH_TEST(a_private_file_is_so_from_the_start_whatever_it_replaces),
        SCRATCH_TEST(an_npy_header_is_a_padded_python_literal),
        cmocka_unit_test(paths_that_leave_a_folder_are_recognized),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
