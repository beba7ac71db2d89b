/* Where a picture's bytes come from: the request itself, or the folder of --media-path. */
#include <errno.h>
#include <fcntl.h>
#include <nettle/base64.h>
#include <stdlib.h>
#include <strings.h>
#include <unistd.h>

#include "media.h"

#define SEND_INSTEAD "send the picture itself, as data:image/jpeg;base64,..."

static QuernStatus make_room(Buffer *file, size_t size, Account *account, QuernError *err) {
    TRY(qn_account_charge(account, size, err));
    *file = (Buffer){.data = malloc(size + 1), .capacity = size + 1};
    return file->data ? QUERN_OK : FAIL_MEMORY(err);
}

/* White space is passed over, and the padding may be missing. */
static QuernStatus read_base64(Buffer *file, Text text, Account *account, QuernError *err) {
    TRY(make_room(file, BASE64_DECODE_LENGTH(text.size), account, err));
    struct base64_decode_ctx state;
    base64_decode_init(&state);
    file->size = file->capacity;
    if (base64_decode_update(&state, &file->size, file->data, text.size, text.data))
        return QUERN_OK;
    return FAIL(err, QUERN_ERR_FORMAT, "is not base64; " SEND_INSTEAD);
}

/* The type that it declares is often wrong, so the bytes decide. */
static QuernStatus read_data_uri(Buffer *file, Text rest, Account *account, QuernError *err) {
    const Text mark = TEXT(";base64");
    const char *comma = memchr(rest.data, ',', rest.size);
    const size_t head = comma ? comma - rest.data : 0;
    if (head < mark.size || strncasecmp(comma - mark.size, mark.data, mark.size) != 0)
        return FAIL(err, QUERN_ERR_FORMAT, "a data URI must be in base64; " SEND_INSTEAD);
    return read_base64(file, (Text){comma + 1, rest.size - head - 1}, account, err);
}

/* Takes over `folder`. What is of another kind is not even opened: that can block on a FIFO, or
 * start a device. The flags hold if it is swapped in between. */
static int open_entry(int folder, const char *name, mode_t kind) {
    const int mode = O_RDONLY | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK | O_NOCTTY;
    struct stat info;
    const bool is_right =
        !fstatat(folder, name, &info, AT_SYMLINK_NOFOLLOW) && (info.st_mode & S_IFMT) == kind;
    const int fd = is_right ? openat(folder, name, mode | (kind == S_IFDIR ? O_DIRECTORY : 0)) : -1;
    close(folder);
    return fd;
}

/* Goes down a part at a time and follows no link, so nothing outside the folder is looked at. */
static int open_inside(char *path) {
    int fd = open(flags.media_folder, O_RDONLY | O_CLOEXEC | O_DIRECTORY);
    for (char *slash; fd >= 0 && (slash = strchr(path, '/')); path = slash + 1) {
        *slash = 0;
        fd = open_entry(fd, path, S_IFDIR);
    }
    return fd < 0 ? -1 : open_entry(fd, path, S_IFREG);
}

/* It is copied, since a mapped file could change after it has been hashed and checked. */
static QuernStatus copy_file(Buffer *file, int fd, Account *account, QuernError *err) {
    struct stat info;
    if (fd < 0 || fstat(fd, &info) || !S_ISREG(info.st_mode))
        return FAIL(err, QUERN_ERR_ARGUMENT,
                    "--media-path has no plain file of that name, and links are not followed");
    if (info.st_size > MAX_IMAGE_BYTES)
        return FAIL(err, QUERN_ERR_ARGUMENT, "the file has over %d MiB", MAX_IMAGE_BYTES >> 20);
    const size_t size = info.st_size;
    TRY(make_room(file, size, account, err));
    while (file->size < size) {
        const ssize_t count = read(fd, file->data + file->size, size - file->size);
        if (!count) break;
        if (count < 0 && errno != EINTR) return FAIL_ERRNO(err, "reading the file");
        file->size += MAX(count, 0);
    }
    return QUERN_OK;
}

/* As in llama.cpp, the name is taken as it is: %2e is three characters. */
static QuernStatus read_named(Buffer *file, Text name, Account *account, QuernError *err) {
    if (!flags.media_folder)
        return FAIL(err, QUERN_ERR_ARGUMENT, "file:// needs --media-path; or " SEND_INSTEAD);
    char path[PATH_MAX] = "";
    if (name.size < sizeof(path)) memcpy(path, name.data, name.size);
    if (strlen(path) != name.size || !qn_path_stays_inside(path))
        return FAIL(err, QUERN_ERR_ARGUMENT,
                    "a name after file:// must be relative to --media-path, with no . or .. part");
    const int fd = open_inside(path);
    const QuernStatus status = copy_file(file, fd, account, err);
    if (fd >= 0) close(fd);
    return status;
}

static bool take_scheme(Text *url, Text scheme) {
    if (url->size < scheme.size || strncasecmp(url->data, scheme.data, scheme.size) != 0)
        return false;
    *url = (Text){url->data + scheme.size, url->size - scheme.size};
    return true;
}

QuernStatus read_media(Buffer *file, Text url, Account *account, QuernError *err) {
    *file = (Buffer){0};
    if (!url.size) return FAIL(err, QUERN_ERR_ARGUMENT, "has no data; " SEND_INSTEAD);
    if (take_scheme(&url, TEXT("data:"))) return read_data_uri(file, url, account, err);
    if (take_scheme(&url, TEXT("file://"))) return read_named(file, url, account, err);
    if (memchr(url.data, ':', url.size))
        return FAIL(err, QUERN_ERR_ARGUMENT, "the server fetches no URL; " SEND_INSTEAD);
    return read_base64(file, url, account, err);
}
