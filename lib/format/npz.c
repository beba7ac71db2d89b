/* As much of the zip format as NumPy writes, with Zip64. Offsets are those of PKWARE's records. */
#include "format/npz.h"

#include <assert.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define ZLIB_CONST
#include <zlib.h>

/* The signatures of a zip file's records, and the sizes of their fixed parts. */
enum { LOCAL = 0x04034b50, CENTRAL = 0x02014b50, END = 0x06054b50, LOCATOR = 0x07064b50 };
enum { LOCAL_SIZE = 30, CENTRAL_SIZE = 46, END_SIZE = 22, LOCATOR_SIZE = 20 };
enum { STORED = 0, DEFLATED = 8, ZIP64_FIELD = 1, MAX_RATIO = 1032 };

typedef struct Zip {
    const uint8_t *bytes;
    size_t size;
} Zip;

typedef struct Member {
    unsigned method;
    uint32_t crc;
    uint64_t size, packed_size, offset;
} Member;

static bool holds(Zip zip, uint64_t offset, uint64_t size) {
    return offset <= zip.size && size <= zip.size - offset;
}

/* A little-endian integer of `size` bytes; 0 outside the file, which no signature matches. */
static uint64_t read_le(Zip zip, uint64_t offset, size_t size) {
    uint64_t value = 0;
    assert(size <= sizeof(value));
    if (holds(zip, offset, size)) memcpy(&value, zip.bytes + offset, size);
    return value;
}

bool qn_is_npz(const uint8_t *bytes, size_t size) {
    const uint64_t signature = read_le((Zip){bytes, size}, 0, 4);
    return signature == LOCAL || signature == END;
}

/* The last record says where the directory is, and a comment may follow it. */
static bool find_directory(Zip zip, uint64_t *offset) {
    for (size_t back = END_SIZE; back <= MIN(zip.size, END_SIZE + UINT16_MAX); back++) {
        const size_t end = zip.size - back;
        if (read_le(zip, end, 4) != END || read_le(zip, end + 20, 2) != back - END_SIZE) continue;
        *offset = read_le(zip, end + 16, 4);
        if (read_le(zip, end - LOCATOR_SIZE, 4) == LOCATOR) {
            const uint64_t zip64_end = read_le(zip, end - LOCATOR_SIZE + 8, 8);
            *offset = read_le(zip, zip64_end + 48, 8);
        }
        return true;
    }
    return false;
}

/* Fields of all ones have their values in an extra field, in this order. */
static Member read_member(Zip zip, uint64_t at) {
    Member m = {.method = read_le(zip, at + 10, 2),
                .crc = read_le(zip, at + 16, 4),
                .packed_size = read_le(zip, at + 20, 4),
                .size = read_le(zip, at + 24, 4),
                .offset = read_le(zip, at + 42, 4)};
    uint64_t *const wide[] = {&m.size, &m.packed_size, &m.offset};
    uint64_t extra = at + CENTRAL_SIZE + read_le(zip, at + 28, 2);
    const uint64_t end = extra + read_le(zip, at + 30, 2);
    while (extra < end && read_le(zip, extra, 2) != ZIP64_FIELD)
        extra += 4 + read_le(zip, extra + 2, 2);
    for (size_t i = 0, used = 0; extra < end && i < COUNT(wide); i++)
        if (*wide[i] == UINT32_MAX) *wide[i] = read_le(zip, extra + 4 + 8 * used++, 8);
    return m;
}

static bool find_member(Zip zip, uint64_t at, const char *key, Member *member) {
    const size_t size = strlen(key);
    while (read_le(zip, at, 4) == CENTRAL) {
        const uint64_t name = at + CENTRAL_SIZE, name_size = read_le(zip, at + 28, 2);
        if (name_size == size + 4 && holds(zip, name, name_size) &&
            !memcmp(zip.bytes + name, key, size) && !memcmp(zip.bytes + name + size, ".npy", 4)) {
            *member = read_member(zip, at);
            return true;
        }
        at = name + name_size + read_le(zip, at + 30, 2) + read_le(zip, at + 32, 2);
    }
    return false;
}

/* zlib counts in 32 bits, and a member may be larger. */
static int inflate_whole(uint8_t *out, const uint8_t *in, const Member *m) {
    z_stream z = {.next_in = in, .next_out = out};
    int result = inflateInit2(&z, -MAX_WBITS);
    while (result == Z_OK) {
        z.avail_in = MIN(m->packed_size - (z.next_in - in), UINT32_MAX);
        z.avail_out = MIN(m->size - (z.next_out - out), UINT32_MAX);
        result = inflate(&z, Z_NO_FLUSH);
    }
    inflateEnd(&z);
    return result == Z_STREAM_END && z.next_out != out + m->size ? Z_DATA_ERROR : result;
}

static QuernStatus damaged(const char *name, QuernError *err) {
    return FAIL(err, QUERN_ERR_FORMAT, "%s: the data is damaged", name);
}

static QuernStatus unpack(Zip zip, const Member *m, const uint8_t **data, void **inflated,
                          const char *name, QuernError *err) {
    const uint64_t start =
        m->offset + LOCAL_SIZE + read_le(zip, m->offset + 26, 2) + read_le(zip, m->offset + 28, 2);
    if (m->method != STORED && m->method != DEFLATED)
        return FAIL(err, QUERN_ERR_UNSUPPORTED, "%s: compression method %u is not supported", name,
                    m->method);
    if (read_le(zip, m->offset, 4) != LOCAL || !holds(zip, start, m->packed_size) ||
        m->size > m->packed_size * (m->method == STORED ? 1 : MAX_RATIO))
        return damaged(name, err);
    *data = zip.bytes + start;
    if (m->method == DEFLATED) {
        *inflated = malloc(m->size + 1);
        const int result = *inflated ? inflate_whole(*inflated, *data, m) : Z_MEM_ERROR;
        if (result == Z_MEM_ERROR) return FAIL_MEMORY(err);
        if (result != Z_STREAM_END) return damaged(name, err);
        *data = *inflated;
    }
    return crc32_z(0, *data, m->size) == m->crc ? QUERN_OK : damaged(name, err);
}

QuernStatus qn_npz_find(NpyArray *array, void **inflated, const uint8_t *bytes, size_t size,
                        const char *key, const char *name, QuernError *err) {
    const Zip zip = {bytes, size};
    uint64_t directory;
    Member member;
    *array = (NpyArray){0};
    *inflated = NULL;
    if (!find_directory(zip, &directory))
        return FAIL(err, QUERN_ERR_FORMAT, "%s: incomplete: the zip directory is missing", name);
    if (!find_member(zip, directory, key, &member)) return QUERN_OK;

    char label[sizeof(err->message) / 2];
    const uint8_t *data;
    snprintf(label, sizeof(label), "%s: %s", name, key);
    TRY(unpack(zip, &member, &data, inflated, label, err));
    return qn_npy_parse(array, data, member.size, label, err);
}
