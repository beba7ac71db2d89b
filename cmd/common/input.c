#include "common/input.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>
#include <zlib.h>

#include "cli/tool.h"
#include "format/sniff.h"

static QuernStatus open_as(TextInput *input, const char *path, bool raw, QuernError *err) {
    const bool standard = strcmp(path, "-") == 0;
    *input = (TextInput){.name = standard ? "standard input" : path};
    const int fd = standard ? dup(STDIN_FILENO) : open(path, O_RDONLY | O_CLOEXEC);
    if (fd < 0) return FAIL_ERRNO(err, "%s", input->name);

    struct stat info;
    if (fstat(fd, &info) == 0) {
        input->id = file_id_of(&info);
        input->file_size = S_ISREG(info.st_mode) && !standard ? info.st_size : 0;
        if (S_ISDIR(info.st_mode))
            errno = EISDIR;
        else if (raw)
            input->raw = fdopen(fd, "rb");
        else
            input->stream = gzdopen(fd, "rb");
    }
    if (input->stream || input->raw) return QUERN_OK;
    const QuernStatus status = FAIL_ERRNO(err, "%s", input->name);
    close(fd);
    return status;
}

QuernStatus input_check(const char *path, QuernError *err) {
    struct stat info;
    if (!strcmp(path, "-")) return QUERN_OK;
    if (stat(path, &info) || access(path, R_OK)) return FAIL_ERRNO(err, "%s", path);
    errno = EISDIR;
    return S_ISDIR(info.st_mode) ? FAIL_ERRNO(err, "%s", path) : QUERN_OK;
}

QuernStatus input_open(TextInput *input, const char *path, QuernError *err) {
    return open_as(input, path, false, err);
}

QuernStatus input_open_raw(TextInput *input, const char *path, QuernError *err) {
    return open_as(input, path, true, err);
}

QuernStatus input_read(TextInput *input, void *buffer, size_t capacity, size_t *size,
                       QuernError *err) {
    if (input->raw) {
        *size = fread(buffer, 1, capacity, input->raw);
        return ferror(input->raw) ? FAIL_ERRNO(err, "%s", input->name) : QUERN_OK;
    }
    *size = gzfread(buffer, 1, capacity, input->stream);
    int cause;
    gzerror(input->stream, &cause);
    switch (cause) {
    case Z_OK: return QUERN_OK;
    case Z_ERRNO: return FAIL_ERRNO(err, "%s", input->name);
    case Z_MEM_ERROR: return FAIL_MEMORY(err);
    case Z_BUF_ERROR: return FAIL(err, QUERN_ERR_FORMAT, "%s: incomplete gzip data", input->name);
    default: return FAIL(err, QUERN_ERR_FORMAT, "%s: damaged gzip data", input->name);
    }
}

static QuernStatus too_long(const TextInput *input, size_t limit, QuernError *err) {
    return FAIL(err, QUERN_ERR_ARGUMENT, "%s: longer than the limit of %zu bytes", input->name,
                limit);
}

static QuernStatus read_growing(TextInput *input, size_t limit, char **text, size_t *size,
                                QuernError *err) {
    if (input->file_size > limit) return too_long(input, limit, err);
    for (size_t capacity = 1 << 16;; capacity *= 2) {
        if (capacity > limit) capacity = limit + 1;
        char *grown = realloc(*text, capacity);
        if (!grown) return FAIL(err, QUERN_ERR_MEMORY, "%s: out of memory", input->name);
        *text = grown;
        size_t got;
        TRY(input_read(input, grown + *size, capacity - *size, &got, err));
        *size += got;
        if (*size > limit) return too_long(input, limit, err);
        if (*size < capacity) {
            grown[*size] = '\0';
            return QUERN_OK;
        }
    }
}

static QuernStatus discard(char **text, QuernStatus status) {
    free(*text);
    *text = NULL;
    return status;
}

QuernStatus input_read_bytes(TextInput *input, size_t limit, char **text, size_t *size,
                             QuernError *err) {
    *text = NULL;
    *size = 0;
    const QuernStatus status = read_growing(input, limit, text, size, err);
    return status ? discard(text, status) : QUERN_OK;
}

QuernStatus input_read_text(TextInput *input, size_t limit, char **text, size_t *size,
                            QuernError *err) {
    TRY(input_read_bytes(input, limit, text, size, err));
    QuernError doubt;
    if (qn_refuse_encoded((Text){*text, *size}, input->name, &doubt))
        report_warning("%s, and is taken byte for byte; %s", doubt.message, doubt.hint);
    return QUERN_OK;
}

QuernStatus input_read_settings(TextInput *input, size_t limit, char **text, size_t *size,
                                QuernError *err) {
    TRY(input_read_bytes(input, limit, text, size, err));
    const Text bare = without_bom((Text){*text, *size});
    const QuernStatus status = qn_refuse_encoded(bare, input->name, err);
    if (status) return discard(text, status);
    memmove(*text, bare.data, bare.size + 1);
    *size = bare.size;
    return QUERN_OK;
}

void input_close(TextInput *input) {
    if (input->stream) gzclose(input->stream);
    if (input->raw) fclose(input->raw);
    input->stream = NULL;
    input->raw = NULL;
}
