#include "cli/log.h"

#include <fcntl.h>
#include <string.h>
#include <unistd.h>

#include "base/file.h"
#include "cli/llama.h"

typedef struct Search {
    FileId id;
    bool found;
} Search;

static bool visit(void *arg, const char *path, const char *name) {
    (void)name;
    Search *search = arg;
    FileId id;
    search->found |= qn_file_id(&id, path) && same_file(id, search->id);
    return true;
}

/* With `in_folders`, also whether it lies in a folder that is named, as a checkpoint's files do. */
static bool is_named(FileId id, const StringList *named, bool in_folders) {
    Search search = {.id = id};
    for (size_t i = 0; i < named->count; i++) {
        const char *list = named->items[i];
        visit(&search, list, NULL);
        const char *mark = strchr(list, '@'); /* as in quern-gguf's KEY=@FILE */
        if (mark) visit(&search, mark + 1, NULL);
        if (in_folders && !qn_visit_files(list, 1, visit, &search)) return true;
        for (Text item; next_word(&list, ',', &item);) {
            char path[PATH_MAX];
            if (!qn_path(path, NULL, "%.*s", (int)item.size, item.data)) visit(&search, path, NULL);
        }
    }
    return search.found;
}

static bool is_stream(FileId id, int fd) {
    struct stat info;
    return !fstat(fd, &info) && same_file(id, file_id_of(&info));
}

/* A run also reads files that no argument names: shards, and what the hub's cache holds. Those are
 * binary or JSON, which a log is not. */
static QuernStatus check_old_file(const char *path, FileId id, const StringList *named,
                                  QuernError *err) {
    char start[4096];
    const int fd = open(path, O_RDONLY | O_CLOEXEC);
    if (fd < 0) return FAIL_ERRNO(err, "%s", path);
    const ssize_t size = read(fd, start, sizeof(start));
    close(fd);
    const Text text = without_bom((Text){start, (size_t)MAX(size, 0)});
    const bool is_ours = !size || text_starts(text, TEXT("quern-"));
    if (is_stream(id, STDIN_FILENO) || is_stream(id, STDOUT_FILENO) ||
        is_named(id, named, !is_ours))
        return FAIL(err, QUERN_ERR_ARGUMENT, "%s: is also an input or an output", path);
    if (size < 0 || memchr(text.data, 0, text.size) || text_starts(text, TEXT("{")))
        return FAIL(err, QUERN_ERR_ARGUMENT, "%s: holds data and is no log, so it is kept", path);
    return QUERN_OK;
}

static QuernStatus empty_log(int fd, const char *path, const StringList *named, QuernError *err) {
    struct stat info;
    if (fstat(fd, &info)) return FAIL_ERRNO(err, "%s", path);
    if (!S_ISREG(info.st_mode)) return QUERN_OK;
    TRY(check_old_file(path, file_id_of(&info), named, err));
    return ftruncate(fd, 0) ? FAIL_ERRNO(err, "%s", path) : QUERN_OK;
}

QuernStatus open_log(const char *path, const StringList *named, QuernError *err) {
    if (!strcmp(path, "-"))
        return FAIL(err, QUERN_ERR_ARGUMENT, "--log-file: standard output is for results");
    FileId id;
    const bool existed = qn_file_id(&id, path);
    if (existed && is_stream(id, STDERR_FILENO)) return QUERN_OK;

    const int fd = open(path, O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666);
    if (fd < 0) return FAIL_ERRNO(err, "%s", path);
    QuernStatus status = empty_log(fd, path, named, err);
    FILE *log = status ? NULL : fdopen(fd, "a");
    if (log) {
        report_also_to(log, path);
        return QUERN_OK;
    }
    if (!status) status = FAIL_ERRNO(err, "%s", path);
    close(fd);
    if (!existed) unlink(path);
    return status;
}
