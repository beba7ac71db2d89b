/* Cutting a file or a pipe into lines, and keeping a copy of a pipe that must be read twice. */
#include "lines.h"

#include <assert.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>
#include <utf8proc.h>
#include <zlib.h>

#include "base/text.h"

enum { READ_SIZE = 4096, MAX_LINE = 16 << 20 };

QuernStatus lines_open(Lines *lines, const char *path, bool prompt, QuernError *err) {
    struct stat info;
    *lines = (Lines){.bytewise = prompt};
    if (!stat(strcmp(path, "-") ? path : "/dev/stdin", &info) && S_ISREG(info.st_mode))
        lines->file_size = (double)info.st_size;
    return (prompt ? input_open_raw : input_open)(&lines->input, path, err);
}

QuernStatus lines_of(Lines *lines, const char *name, const char *text, QuernError *err) {
    *lines = (Lines){.input.name = name, .ended = true};
    buffer_add(&lines->buffer, *text ? text : "\n", MAX(strlen(text), 1));
    return lines->buffer.failed ? FAIL_MEMORY(err) : QUERN_OK;
}

static QuernStatus copy_failed(const Lines *lines, QuernError *err) {
    qn_error_set_errno(err, "%s: keeping a copy in %s", lines->input.name, lines->copy_folder);
    qn_error_hint(err, "name the input as a file, or set TMPDIR to a folder with room");
    return QUERN_ERR_IO;
}

QuernStatus lines_keep(Lines *lines, const char *folder, QuernError *err) {
    if (lines->input.file_size || lines->ended) return QUERN_OK;
    char path[PATH_MAX];
    lines->copy_folder = folder;
    int fd;
    if (qn_open_temporary(&fd, path, folder, NULL)) return copy_failed(lines, err);
    lines->copy = fdopen(fd, "w+b");
    if (lines->copy) return QUERN_OK;
    close(fd);
    return FAIL_MEMORY(err);
}

void lines_replay(Lines *lines, const char *name, FILE *copy) {
    *lines = (Lines){.input = {.raw = copy, .name = name}};
    rewind(copy);
}

void lines_blame(const Lines *lines, QuernError *err) {
    char place[PATH_MAX + 32];
    snprintf(place, sizeof(place), "%s: line %zu", lines->input.name, lines->number);
    qn_error_prefix(err, place);
}

static QuernStatus read_more(Lines *lines, QuernError *err) {
    Buffer *b = &lines->buffer;
    if (lines->start) memmove(b->data, b->data + lines->start, b->size - lines->start);
    b->size -= lines->start;
    const size_t straddling = lines->separator ? strlen(lines->separator) - 1 : 0;
    lines->searched = b->size - MIN(b->size, straddling);
    lines->start = 0;

    const size_t wanted = lines->bytewise ? 1 : READ_SIZE;
    size_t got;
    if (!buffer_room(b, wanted)) return FAIL_MEMORY(err);
    TRY(input_read(&lines->input, b->data + b->size, wanted, &got, err));
    lines->ended = got < wanted;
    if (lines->copy && (fwrite(b->data + b->size, 1, got, lines->copy) < got ||
                        (lines->ended && fflush(lines->copy))))
        return copy_failed(lines, err);
    b->size += got;
    return QUERN_OK;
}

QuernStatus lines_next(Lines *lines, char **text, size_t *size, QuernError *err) {
    const Buffer *b = &lines->buffer;
    const Text end = lines->separator ? text_of(lines->separator) : TEXT("\n");
    const uint8_t *feed = NULL;
    *text = NULL;
    for (;;) {
        if (b->size > lines->searched)
            feed = memmem(b->data + lines->searched, b->size - lines->searched, end.data, end.size);
        *size = (feed ? (size_t)(feed - b->data) : b->size) - lines->start;
        if (feed || lines->ended || *size > MAX_LINE) break;
        TRY(read_more(lines, err));
    }
    if (!feed && !*size) return QUERN_OK;
    lines->number++;
    if (*size > MAX_LINE)
        return FAIL(err, QUERN_ERR_ARGUMENT, "%s: line %zu: longer than the limit of %d bytes",
                    lines->input.name, lines->number, MAX_LINE);

    *text = (char *)b->data + lines->start;
    lines->start += feed ? *size + end.size : *size;
    lines->searched = lines->start;
    assert(lines->start <= b->size);
    if (lines->separator && !feed && (*text)[*size - 1] == '\n') --*size; /* a file's last */
    if ((!lines->separator || !feed) && *size && (*text)[*size - 1] == '\r') --*size;
    if (lines->separator && !feed && !*size && lines->number > 1) {
        lines->number--;
        *text = NULL;
        return QUERN_OK;
    }
    if (!lines->separator && !feed && lines->number == 1 && memchr(*text, '\r', *size)) {
        *text = NULL;
        qn_error_set(err, QUERN_ERR_FORMAT, "%s: its lines end with CR alone", lines->input.name);
        qn_error_hint(err, "convert them with tr '\\r' '\\n'");
        return QUERN_ERR_FORMAT;
    }
    const size_t mark = *size - without_bom((Text){*text, *size}).size;
    *text += mark;
    *size -= mark;
    return QUERN_OK;
}

double lines_progress(const Lines *lines) {
    if (!lines->file_size || !lines->input.stream) return -1;
    return (double)gzoffset(lines->input.stream) / lines->file_size;
}

void lines_close(Lines *lines) {
    input_close(&lines->input);
    free(lines->buffer.data);
}

QuernStatus check_utf8(const char *text, size_t size, QuernError *err) {
    for (size_t at = 0; at < size;) {
        int32_t code;
        const ssize_t length =
            utf8proc_iterate((const uint8_t *)text + at, (ssize_t)(size - at), &code);
        if (length < 0 || !code) {
            qn_error_set(err, QUERN_ERR_FORMAT, "is not UTF-8 text: byte %zu is 0x%02x", at + 1,
                         (uint8_t)text[at]);
            qn_error_hint(err, "convert it with iconv, or drop such bytes with iconv -c");
            return QUERN_ERR_FORMAT;
        }
        at += length;
    }
    return QUERN_OK;
}
