#include "base/file.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/os.h"

QuernStatus qn_path(char *path, QuernError *err, const char *format, ...) {
    va_list args;
    va_start(args, format);
    const int length = vsnprintf(path, PATH_MAX, format, args);
    va_end(args);
    if (length >= 0 && length < PATH_MAX) return QUERN_OK;
    errno = ENAMETOOLONG;
    return FAIL_ERRNO(err, "%.80s...", path);
}

bool qn_path_stays_inside(const char *path) {
    for (;; path++) {
        const size_t length = strcspn(path, "/");
        if (length <= 2 && strspn(path, ".") == length) return false;
        path += length;
        if (!*path) return true;
    }
}

QuernStatus qn_open_temporary(int *fd, char *path, const char *folder, QuernError *err) {
    TRY(qn_path(path, err, "%s/quern-XXXXXX", folder));
    *fd = mkostemp(path, O_CLOEXEC);
    if (*fd < 0) return FAIL_ERRNO(err, "%s", path);
    unlink(path);
    return QUERN_OK;
}

bool qn_file_id(FileId *id, const char *path) {
    struct stat info;
    if (stat(path, &info)) return false;
    *id = file_id_of(&info);
    return true;
}

static bool visit_folder(const char *folder, size_t skip, int depth, FileVisit *visit, void *arg) {
    DIR *list = opendir(folder);
    if (!list) return errno != ENOMEM;
    bool whole = true;
    for (const struct dirent *entry; whole && (entry = readdir(list));) {
        char path[PATH_MAX];
        struct stat info;
        if (!qn_path_stays_inside(entry->d_name) ||
            qn_path(path, NULL, "%s/%s", folder, entry->d_name) || stat(path, &info))
            continue;
        if (S_ISREG(info.st_mode)) whole = visit(arg, path, path + skip);
        if (S_ISDIR(info.st_mode) && depth) whole = visit_folder(path, skip, depth - 1, visit, arg);
    }
    closedir(list);
    return whole;
}

bool qn_visit_files(const char *folder, int depth, FileVisit *visit, void *arg) {
    return visit_folder(folder, strlen(folder) + 1, depth, visit, arg);
}

static QuernStatus map_descriptor(MappedFile *file, int fd, const char *path, QuernError *err) {
    struct stat info;
    if (fstat(fd, &info)) return FAIL_ERRNO(err, "%s", path);
    if (!S_ISREG(info.st_mode))
        return FAIL(err, QUERN_ERR_IO, "%s: is a %s, not a regular file", path,
                    S_ISDIR(info.st_mode) ? "directory" : "pipe or device");
    void *data = info.st_size ? mmap(NULL, info.st_size, PROT_READ, MAP_PRIVATE, fd, 0) : NULL;
    if (data == MAP_FAILED) return FAIL_ERRNO(err, "%s", path);
    *file = (MappedFile){data, info.st_size, file_id_of(&info)};
    return QUERN_OK;
}

QuernStatus qn_file_map(MappedFile *file, const char *path, QuernError *err) {
    *file = (MappedFile){0};
    if (!strcmp(path, "-"))
        return FAIL(err, QUERN_ERR_UNSUPPORTED,
                    "-: this input is mapped, so it must be a named file");
    /* Without O_NONBLOCK, a named pipe would wait for a writer before it could be refused. */
    const int fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (fd < 0) return FAIL_ERRNO(err, "%s", path);
    const QuernStatus status = map_descriptor(file, fd, path, err);
    close(fd);
    return status;
}

void qn_file_unmap(MappedFile *file) {
    if (file->data) munmap((void *)file->data, file->size);
    *file = (MappedFile){0};
}

void qn_file_release(const void *mapped, size_t size) {
    const size_t page = sysconf(_SC_PAGESIZE), skip = -(uintptr_t)mapped % page;
    if (size >= skip + page) qn_os_drop_pages((char *)mapped + skip, (size - skip) / page * page);
}
