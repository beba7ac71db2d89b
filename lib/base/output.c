#include "base/output.h"

#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <termios.h>
#include <unistd.h>

#include "base/os.h"

bool qn_is_stdout(const char *path) {
    FileId id;
    struct stat out;
    return !strcmp(path, "-") || (qn_file_id(&id, path) && !fstat(STDOUT_FILENO, &out) &&
                                  same_file(id, file_id_of(&out)));
}

bool qn_garbles(int fd) {
    struct termios mode;
    return !tcgetattr(fd, &mode) && mode.c_oflag & OPOST;
}

struct OutputFile {
    int fd;
    bool is_stream; /* a pipe, a device or standard output: written in place */
    bool is_private;
    size_t room; /* bytes left under the process's limit on file sizes */
    char label[PATH_MAX], target[PATH_MAX], folder[PATH_MAX];
    char temporary[PATH_MAX]; /* empty while the file has no name */
};

/* Sets the target and its folder. Unlike realpath(), this follows a link to a file yet to be. */
static QuernStatus follow_links(OutputFile *file, const char *path, QuernError *err) {
    TRY(qn_path(file->target, err, "%s", path));
    for (int hops = 0; hops < 40; hops++) {
        char text[PATH_MAX];
        memcpy(text, file->target, sizeof(text));
        TRY(qn_path(file->folder, err, "%s", dirname(text)));
        const ssize_t size = readlink(file->target, text, sizeof(text) - 1);
        if (size < 0) return QUERN_OK;
        text[size] = '\0';
        TRY(text[0] == '/' ? qn_path(file->target, err, "%s", text)
                           : qn_path(file->target, err, "%s/%s", file->folder, text));
    }
    errno = ELOOP;
    return FAIL_ERRNO(err, "%s", path);
}

static mode_t first_mode(const OutputFile *file) {
    return file->is_private ? 0600 : 0666;
}

/* Gives the file an unused name beside its target, creating it if it is not open yet. */
static QuernStatus name_temporary(OutputFile *file, QuernError *err) {
    for (unsigned n = 0;; n++) {
        char path[PATH_MAX];
        TRY(qn_path(path, err, "%s/quern-%d-%u.part", file->folder, (int)getpid(), n));
        const int flags = O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC;
        if (file->fd >= 0 ? !qn_os_name_file(file->fd, path)
                          : (file->fd = open(path, flags, first_mode(file))) >= 0)
            return qn_path(file->temporary, err, "%s", path);
        if (errno != EEXIST) return FAIL_ERRNO(err, "%s", file->label);
    }
}

static QuernStatus open_replacement(OutputFile *file, const struct stat *old, QuernError *err) {
    TRY(follow_links(file, file->label, err));
    /* A rename would get past a read-only mode, which the owner set for a reason. */
    if (old && access(file->target, W_OK)) return FAIL_ERRNO(err, "%s", file->label);
    if (access(file->folder, F_OK)) {
        qn_error_set_errno(err, "%s", file->label);
        qn_error_hint(err, "make the folder %s first", file->folder);
        return QUERN_ERR_IO;
    }
    file->fd = qn_os_open_unnamed(file->folder, first_mode(file));
    if (file->fd < 0) TRY(name_temporary(file, err)); /* as on NFS, FAT and macOS */
    if (old && !file->is_private) {
        /* Best effort: only root may give a file away, and some file systems have no modes. */
        if (fchown(file->fd, old->st_uid, old->st_gid)) (void)!fchown(file->fd, -1, old->st_gid);
        fchmod(file->fd, old->st_mode & 0777);
    }
    return QUERN_OK;
}

/* Writing past RLIMIT_FSIZE raises SIGXFSZ, whose handling is not a library's to change. */
static size_t room_under_limit(int fd) {
    struct stat info;
    struct rlimit limit;
    if (fstat(fd, &info) || !S_ISREG(info.st_mode) || getrlimit(RLIMIT_FSIZE, &limit))
        return SIZE_MAX;
    return limit.rlim_cur - MIN(limit.rlim_cur, (rlim_t)info.st_size);
}

static QuernStatus open_output(OutputFile *file, const char *path, const FileId *inputs,
                               size_t n_inputs, QuernError *err) {
    if (!*path) return FAIL(err, QUERN_ERR_ARGUMENT, "output file: the name is empty");
    const bool dash = !strcmp(path, "-");
    TRY(qn_path(file->label, err, "%s", dash ? "standard output" : path));

    struct stat old;
    const bool exists = !(dash ? fstat(STDOUT_FILENO, &old) : stat(path, &old));
    if (!exists && (errno != ENOENT || path[strlen(path) - 1] == '/'))
        return FAIL_ERRNO(err, "%s", file->label);
    for (size_t i = 0; exists && S_ISREG(old.st_mode) && i < n_inputs; i++)
        if (same_file(inputs[i], file_id_of(&old)))
            return FAIL(err, QUERN_ERR_ARGUMENT, "%s: the output is the same file as an input",
                        file->label);

    /* Replacing the file behind /dev/stdout would undo the shell's ">>". */
    const bool is_stdout = qn_is_stdout(path);
    file->is_stream = is_stdout || (exists && !S_ISREG(old.st_mode));
    if (!file->is_stream) return open_replacement(file, exists ? &old : NULL, err);
    file->fd =
        is_stdout ? fcntl(STDOUT_FILENO, F_DUPFD_CLOEXEC, 0) : open(path, O_WRONLY | O_CLOEXEC);
    return file->fd < 0 ? FAIL_ERRNO(err, "%s", file->label) : QUERN_OK;
}

static QuernStatus new_output(OutputFile **file, const char *path, bool is_private,
                              const FileId *inputs, size_t n_inputs, QuernError *err) {
    *file = NULL;
    OutputFile *opened = calloc(1, sizeof(*opened));
    if (!opened) return FAIL_MEMORY(err);
    opened->fd = -1;
    opened->is_private = is_private;
    const QuernStatus status = open_output(opened, path, inputs, n_inputs, err);
    if (status) {
        qn_output_close(opened);
        return status;
    }
    opened->room = room_under_limit(opened->fd);
    *file = opened;
    return QUERN_OK;
}

QuernStatus qn_output_open(OutputFile **file, const char *path, const FileId *inputs,
                           size_t n_inputs, QuernError *err) {
    return new_output(file, path, false, inputs, n_inputs, err);
}

QuernStatus qn_output_open_private(OutputFile **file, const char *path, QuernError *err) {
    return new_output(file, path, true, NULL, 0, err);
}

static QuernStatus check_room(const OutputFile *file, size_t size, QuernError *err) {
    if (size <= file->room) return QUERN_OK;
    errno = EFBIG;
    qn_error_set_errno(err, "%s", file->label);
    qn_error_hint(err, "raise the file size limit (ulimit -f)");
    return QUERN_ERR_IO;
}

QuernStatus qn_output_reserve(OutputFile *file, size_t size, QuernError *err) {
    TRY(check_room(file, size, err));
    if (file->is_stream || !qn_os_reserve(file->fd, size)) return QUERN_OK;
    /* Any other cause means that the file system cannot say in advance. */
    if (errno != ENOSPC && errno != EDQUOT && errno != EFBIG) return QUERN_OK;
    return FAIL_ERRNO(err, "%s: writing %zu bytes", file->label, size);
}

QuernStatus qn_output_write(OutputFile *file, const void *data, size_t size, QuernError *err) {
    if (file->is_stream && size && qn_garbles(file->fd) && memchr(data, 0, size)) {
        qn_error_set(err, QUERN_ERR_ARGUMENT, "%s: binary output is not for a terminal",
                     file->label);
        qn_error_hint(err, "name a file, or use a pipe");
        return QUERN_ERR_ARGUMENT;
    }
    TRY(check_room(file, size, err));
    file->room -= size;
    for (size_t done = 0; done < size;) {
        const ssize_t n = write(file->fd, (const char *)data + done, size - done);
        if (n < 0 && errno == EFAULT)
            return FAIL(err, QUERN_ERR_IO, "%s: its input shrank while in use", file->label);
        if (n < 0 && errno != EINTR) return FAIL_ERRNO(err, "%s", file->label);
        if (n > 0) done += n;
    }
    /* The disk can work meanwhile, which leaves little for the commit to wait for. */
    if (!file->is_stream && size >= 1 << 20) qn_os_start_sync(file->fd);
    return QUERN_OK;
}

static QuernStatus publish(OutputFile *file, QuernError *err) {
    if (!file->temporary[0]) {
        /* A new name takes one step. No call links over an old one, so that takes two. */
        if (!qn_os_name_file(file->fd, file->target)) return QUERN_OK;
        TRY(name_temporary(file, err));
    }
    if (rename(file->temporary, file->target)) return FAIL_ERRNO(err, "%s", file->label);
    file->temporary[0] = '\0';
    return QUERN_OK;
}

/* Makes the new name last through a power cut, where the file system can. */
static void sync_folder(const OutputFile *file) {
    const int fd = open(file->folder, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (fd < 0) return;
    qn_os_sync(fd);
    close(fd);
}

QuernStatus qn_output_commit_all(OutputFile *const *files, size_t n_files, QuernError *err) {
    for (size_t i = 0; i < n_files; i++)
        if (!files[i]->is_stream && qn_os_sync(files[i]->fd))
            return FAIL_ERRNO(err, "%s", files[i]->label);

    /* An interrupt waits until all the names are in place. */
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_BLOCK, &all, &before);
    QuernStatus status = QUERN_OK;
    for (size_t i = 0; i < n_files && !status; i++)
        if (!files[i]->is_stream) status = publish(files[i], err);
    pthread_sigmask(SIG_SETMASK, &before, NULL);

    for (size_t i = 0; i < n_files && !status; i++)
        if (!files[i]->is_stream) sync_folder(files[i]);
    return status;
}

QuernStatus qn_output_commit(OutputFile *file, QuernError *err) {
    return qn_output_commit_all(&file, 1, err);
}

void qn_output_close(OutputFile *file) {
    if (!file) return;
    if (file->fd >= 0) close(file->fd);
    if (file->temporary[0]) unlink(file->temporary);
    free(file);
}
