#include "line_feed.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "format/sniff.h"

enum { GZIP_WINDOW_BITS = 16 + MAX_WBITS };

QuernStatus feed_open(LineFeed *f, const char *path, size_t max_line, QuernError *err) {
    const bool standard = strcmp(path, "-") == 0;
    *f = (LineFeed){.name = standard ? "standard input" : path, .max_line = max_line};
    f->fd = standard ? dup(STDIN_FILENO) : open(path, O_RDONLY | O_CLOEXEC);
    if (f->fd < 0) return FAIL_ERRNO(err, "%s", f->name);
    struct stat info;
    if (!fstat(f->fd, &info) && S_ISREG(info.st_mode)) f->file_size = info.st_size;
    if (!buffer_room(&f->text, FEED_READ_SIZE)) return FAIL_MEMORY(err);
    return inflateInit2(&f->zip, GZIP_WINDOW_BITS) == Z_OK ? QUERN_OK : FAIL_MEMORY(err);
}

void feed_close(LineFeed *f) {
    if (f->fd >= 0) close(f->fd);
    inflateEnd(&f->zip);
    free(f->text.data);
}

static bool is_readable(const LineFeed *f, bool wait) {
    return poll(&(struct pollfd){.fd = f->fd, .events = POLLIN}, 1, wait ? -1 : 0) > 0;
}

static QuernStatus read_raw(LineFeed *f, QuernError *err) {
    const ssize_t got = read(f->fd, f->raw, sizeof(f->raw));
    if (got < 0)
        return errno == EINTR || errno == EAGAIN ? QUERN_OK : FAIL_ERRNO(err, "%s", f->name);
    f->at_eof = !got;
    f->n_bytes_read += got;
    f->zip.next_in = f->raw;
    f->zip.avail_in = (uInt)got;
    /* Gzip's first byte is enough, as no JSON starts with it. */
    if (got && f->encoding == FEED_UNKNOWN)
        f->encoding = f->raw[0] == 0x1f ? FEED_GZIP : FEED_PLAIN;
    if (f->at_eof && f->in_member)
        return FAIL(err, QUERN_ERR_FORMAT, "%s: incomplete gzip data", f->name);
    return QUERN_OK;
}

/* Adds at most FEED_READ_SIZE bytes to the text. */
static QuernStatus decode_raw(LineFeed *f, QuernError *err) {
    z_stream *zip = &f->zip;
    uint8_t *room = buffer_room(&f->text, FEED_READ_SIZE);
    if (!room) return FAIL_MEMORY(err);
    if (f->encoding == FEED_PLAIN) {
        buffer_add(&f->text, zip->next_in, zip->avail_in);
        zip->avail_in = 0;
        return QUERN_OK;
    }
    zip->next_out = room;
    zip->avail_out = FEED_READ_SIZE;
    const int result = inflate(zip, Z_NO_FLUSH);
    f->text.size += FEED_READ_SIZE - zip->avail_out;
    f->in_member = result != Z_STREAM_END;
    f->has_more = f->in_member && !zip->avail_out;
    if (result == Z_STREAM_END) inflateReset(zip); /* another member may follow */
    if (result == Z_OK || result == Z_STREAM_END || result == Z_BUF_ERROR) return QUERN_OK;
    if (result == Z_MEM_ERROR) return FAIL_MEMORY(err);
    return FAIL(err, QUERN_ERR_FORMAT, "%s: damaged gzip data", f->name);
}

/* Moves `searched` to the end of the next line, and returns whether there is one. */
static bool find_line_end(LineFeed *f) {
    const uint8_t *text = f->text.data;
    if (f->after_cr && f->start < f->text.size) {
        f->searched = f->start += text[f->start] == '\n';
        f->after_cr = false;
    }
    for (; f->searched < f->text.size; f->searched++)
        if (text[f->searched] == '\n' || text[f->searched] == '\r') return true;
    return false;
}

/* Keeps only the start of the next line, and of one that is too long nothing. */
static void compact(LineFeed *f) {
    Buffer *text = &f->text;
    f->too_long |= text->size - f->start > f->max_line;
    if (f->too_long) f->start = text->size;
    if (f->start) memmove(text->data, text->data + f->start, text->size - f->start);
    f->searched = text->size -= f->start;
    f->start = 0;
}

static QuernStatus take_line(LineFeed *f, Text *line, QuernError *err) {
    const Text rest = text_at(f->text.data + f->start, f->text.size - f->start);
    const size_t size = f->searched - f->start;
    const bool too_long = f->too_long || size > f->max_line;
    if (!f->number++ && !f->too_long) TRY(qn_refuse_encoded(rest, f->name, err));
    f->after_cr = size < rest.size && rest.data[size] == '\r';
    f->start = f->searched += size < rest.size;
    f->too_long = false;
    if (too_long)
        return FAIL(err, QUERN_ERR_FULL, "longer than the limit of %zu bytes", f->max_line);
    *line = without_bom((Text){rest.data, size});
    return QUERN_OK;
}

static QuernStatus next_line(LineFeed *f, bool wait, Text *line, QuernError *err) {
    while (!find_line_end(f)) {
        compact(f);
        if (f->zip.avail_in || f->has_more) {
            TRY(decode_raw(f, err));
        } else if (f->at_eof) {
            if (f->text.size || f->too_long) break;
            f->ended = true;
            return QUERN_OK;
        } else if (is_readable(f, wait)) {
            TRY(read_raw(f, err));
        } else if (!wait) {
            return QUERN_OK;
        }
    }
    return take_line(f, line, err);
}

QuernStatus feed_next(LineFeed *f, bool wait, Text *line, QuernError *err) {
    *line = (Text){0};
    const QuernStatus status = f->ended ? QUERN_OK : next_line(f, wait, line, err);
    f->ended |= status && status != QUERN_ERR_FULL;
    return status;
}

double feed_progress(const LineFeed *f) {
    const size_t unread = f->encoding == FEED_PLAIN ? f->text.size - f->start : 0;
    return (double)(f->n_bytes_read - f->zip.avail_in - unread) / (double)f->file_size;
}
