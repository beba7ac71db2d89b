/* Appending records to the journal's file, and mapping those that are sound. */
#include "study/calibrate/journal.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>
#include <zlib.h>

#include "base/os.h"

enum { VERSION = 1, CHECK_STEP = 8 << 20 };

#define MAGIC "quern calibration\n"
#define WITHDRAWN UINT64_MAX

typedef struct Header {
    char magic[20];
    uint32_t version;
    uint64_t fingerprint;
} Header;

typedef struct Label {
    uint64_t key, size, check;
} Label;

typedef struct Record {
    Label label;
    uint8_t *pages;
    size_t offset; /* of the data in them */
    size_t place;  /* of the label in the file */
} Record;

struct Journal {
    char path[PATH_MAX];
    int fd;
    bool removable; /* it has a name, and is known to be a journal */
    uint64_t fingerprint;
    bool is_former; /* the header still has a migration's fingerprint */
    size_t end;
    Record *records;
    size_t n_records;
};

static uLong check_label(const Label *label) {
    return crc32_z(0, (const Bytef *)label, offsetof(Label, check));
}

static QuernStatus write_at(Journal *j, size_t offset, const void *data, size_t size,
                            QuernError *err) {
    for (size_t done = 0; done < size;) {
        const ssize_t n =
            pwrite(j->fd, (const char *)data + done, size - done, (off_t)(offset + done));
        if (n < 0 && errno != EINTR) return FAIL_ERRNO(err, "%s", j->path);
        done += MAX(n, 0);
    }
    return QUERN_OK;
}

/* Takes in the record that starts at the journal's end. */
static QuernStatus map_record(Journal *j, Label label, QuernError *err) {
    Record *records = reallocarray(j->records, j->n_records + 1, sizeof(Record));
    if (!records) return FAIL_MEMORY(err);
    j->records = records;
    const size_t start = j->end + sizeof(label), offset = start % sysconf(_SC_PAGESIZE);
    void *pages =
        mmap(NULL, offset + label.size, PROT_READ, MAP_SHARED, j->fd, (off_t)(start - offset));
    if (pages == MAP_FAILED) return FAIL_ERRNO(err, "%s", j->path);
    records[j->n_records++] = (Record){label, pages, offset, j->end};
    j->end = start + label.size;
    return QUERN_OK;
}

static void unmap_last(Journal *j) {
    const Record *last = &j->records[--j->n_records];
    munmap(last->pages, last->offset + last->label.size);
    j->end -= sizeof(Label) + last->label.size;
}

static uLong checksum(const Record *record) {
    uLong check = check_label(&record->label);
    for (size_t at = 0; at < record->label.size; at += CHECK_STEP) {
        const size_t size = MIN(record->label.size - at, CHECK_STEP);
        check = crc32_z(check, record->pages + record->offset + at, size);
        qn_file_release(record->pages + record->offset + at, size);
    }
    return check;
}

static QuernStatus read_records(Journal *j, size_t file_size, QuernError *err) {
    Label label;
    while (j->end + sizeof(label) < file_size &&
           pread(j->fd, &label, sizeof(label), (off_t)j->end) == sizeof(label) && label.size &&
           label.size <= file_size - j->end - sizeof(label)) {
        TRY(map_record(j, label, err));
        if (checksum(&j->records[j->n_records - 1]) == label.check) continue;
        unmap_last(j);
        break;
    }
    return QUERN_OK;
}

static bool is_for(const Migration *migration, uint64_t fingerprint) {
    for (size_t i = 0; migration && i < COUNT(migration->fingerprints); i++)
        if (migration->fingerprints[i] == fingerprint) return true;
    return false;
}

/* Relabels in place, which needs no room. Until the header changes, this can be done again. */
static QuernStatus migrate(Journal *j, const Migration *migration, QuernError *err) {
    for (size_t i = 0; i < j->n_records; i++) {
        Record *record = &j->records[i];
        if (migration->keeps(migration->arg, j, record->label.key)) continue;
        record->label.key = WITHDRAWN;
        record->label.check = checksum(record);
        TRY(write_at(j, record->place, &record->label, sizeof(Label), err));
    }
    return QUERN_OK;
}

static QuernStatus open_named(Journal *j, const char *path, int flags, QuernError *err) {
    TRY(qn_path(j->path, err, "%s", path));
    j->fd = open(path, O_RDWR | O_CLOEXEC | O_NONBLOCK | flags, 0666);
    if (j->fd < 0) return FAIL_ERRNO(err, "%s", path);
    if (flock(j->fd, LOCK_EX | LOCK_NB) && errno == EWOULDBLOCK)
        return FAIL(err, QUERN_ERR_IO, "%s: another calibration is using it", path);
    return QUERN_OK;
}

static const char *temporary_folder(void) {
    const char *folder = getenv("TMPDIR");
    return folder && *folder ? folder : "/tmp";
}

/* An empty file passes, with a header of zeros. */
static QuernStatus read_header(const Journal *j, Header *header, size_t *file_size,
                               QuernError *err) {
    struct stat info;
    *header = (Header){0};
    if (fstat(j->fd, &info)) return FAIL_ERRNO(err, "%s", j->path);
    const ssize_t size = S_ISREG(info.st_mode) ? pread(j->fd, header, sizeof(*header), 0) : -1;
    if (size < 0 ||
        (size && memcmp(header->magic, (Header){.magic = MAGIC}.magic, sizeof(header->magic)) != 0))
        return FAIL(err, QUERN_ERR_FORMAT,
                    "%s: not the state of a calibration, so it is left alone", j->path);
    *file_size = info.st_size;
    return QUERN_OK;
}

static QuernStatus write_header(Journal *j, QuernError *err) {
    const Header header = {MAGIC, VERSION, j->fingerprint};
    TRY(write_at(j, 0, &header, sizeof(header), err));
    j->is_former = false;
    return QUERN_OK;
}

static QuernStatus start(Journal *j, const char *path, const Migration *migration,
                         QuernError *err) {
    Header found;
    size_t size;
    TRY(path ? open_named(j, path, O_CREAT, err)
             : qn_open_temporary(&j->fd, j->path, temporary_folder(), err));
    TRY(read_header(j, &found, &size, err));
    j->removable = path;

    const bool readable = size >= sizeof(found) && found.version == VERSION;
    j->is_former = readable && is_for(migration, found.fingerprint);
    const bool current = j->is_former || (readable && found.fingerprint == j->fingerprint);
    j->end = sizeof(Header);
    if (current) TRY(read_records(j, size, err));
    if (j->is_former) TRY(migrate(j, migration, err));
    /* Old records go first, so that they never stand under the new fingerprint. */
    if (ftruncate(j->fd, current ? (off_t)j->end : 0) || (size && qn_os_sync_data(j->fd)))
        return FAIL_ERRNO(err, "%s", j->path);
    return j->is_former ? QUERN_OK : write_header(j, err);
}

QuernStatus qn_journal_open(Journal **journal, const char *path, uint64_t fingerprint,
                            const Migration *migration, QuernError *err) {
    Journal *j = calloc(1, sizeof(*j));
    if (!j) return FAIL_MEMORY(err);
    *j = (Journal){.fd = -1, .fingerprint = fingerprint};
    const QuernStatus status = start(j, path, migration, err);
    if (status)
        qn_journal_close(j, false);
    else
        *journal = j;
    return status;
}

QuernStatus qn_journal_check(const char *path, size_t *size, QuernError *err) {
    Journal j = {.fd = -1};
    Header header;
    *size = 0;
    if (!path || access(path, F_OK)) return QUERN_OK;
    QuernStatus status = open_named(&j, path, 0, err);
    if (!status) status = read_header(&j, &header, size, err);
    if (j.fd >= 0) close(j.fd);
    return status;
}

/* The room is an output that is never committed. */
QuernStatus qn_journal_hold_room(OutputFile **room, const char *path, size_t size,
                                 QuernError *err) {
    char temporary[PATH_MAX];
    *room = NULL;
    if (!path) TRY(qn_path(temporary, err, "%s/quern-XXXXXX", temporary_folder()));
    const QuernStatus status = qn_output_open(room, path ? path : temporary, NULL, 0, err);
    /* A journal that exists can grow in a folder that takes no new file. */
    if (status) return path && !access(path, W_OK) ? QUERN_OK : status;
    return size ? qn_output_reserve(*room, size, err) : QUERN_OK;
}

size_t qn_record_size(size_t size) {
    return sizeof(Label) + size;
}

void qn_journal_close(Journal *j, bool remove) {
    if (!j) return;
    struct stat info;
    /* Without a link, the name has gone to another file. */
    if (j->removable && (remove || !j->n_records) && !fstat(j->fd, &info) && info.st_nlink)
        unlink(j->path);
    while (j->n_records) unmap_last(j);
    if (j->fd >= 0) close(j->fd);
    free(j->records);
    free(j);
}

QuernStatus qn_journal_add(Journal *j, uint64_t key, const void *data, size_t size,
                           QuernError *err) {
    Label label = {key, size, 0};
    label.check = crc32_z(check_label(&label), data, size);
    if (j->is_former) TRY(write_header(j, err));
    TRY(write_at(j, j->end, &label, sizeof(label), err));
    TRY(write_at(j, j->end + sizeof(label), data, size, err));
    return map_record(j, label, err);
}

const uint8_t *qn_journal_find(const Journal *j, uint64_t key, size_t size) {
    for (size_t i = j->n_records; i--;) {
        const Record *record = &j->records[i];
        if (record->label.key == key && record->label.size == size)
            return record->pages + record->offset;
    }
    return NULL;
}
