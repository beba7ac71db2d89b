/* Finished work, kept in a file so that it takes no memory and outlasts the process.
 *
 * The file is a header and then records, all little-endian:
 *
 *     header   "quern calibration\n", 2 zero bytes, u32 version, u64 fingerprint
 *     record   u64 key, u64 size, u64 CRC-32 of the key, the size and the data; the data
 *
 * The fingerprint stands for everything that the work depends on. A key of all ones marks a record
 * that was withdrawn. */
#pragma once

#include "base/output.h"

typedef struct Journal Journal;

/* Earlier fingerprints of the same work, and which of the records under them still hold. The file
 * keeps such a fingerprint until a record is added, so that other settings can still take it over.
 */
typedef struct Migration {
    uint64_t fingerprints[3];
    bool (*keeps)(const void *arg, const Journal *journal, uint64_t key);
    const void *arg;
} Migration;

/* Keeps the records of a file that has this version and fingerprint, up to the first damaged one,
 * and starts any other journal afresh, unless `migration`, which may be NULL, is for it. A file
 * that is no journal, or is in use, is refused. With a NULL path the file is a temporary one. */
QuernStatus qn_journal_open(Journal **journal, const char *path, uint64_t fingerprint,
                            const Migration *migration, QuernError *err);

/* Refuses what qn_journal_open() would refuse of an existing file, and changes nothing. *size is 0
 * if there is none. */
QuernStatus qn_journal_check(const char *path, size_t *size, QuernError *err);

/* Takes up `size` bytes of the disk that the journal is on, until *room is closed. */
QuernStatus qn_journal_hold_room(OutputFile **room, const char *path, size_t size, QuernError *err);

/* Of the file, for a record with this much data. */
size_t qn_record_size(size_t size);

/* Accepts NULL. The file is removed if that is asked for, or if it has no records. */
void qn_journal_close(Journal *journal, bool remove);

QuernStatus qn_journal_add(Journal *journal, uint64_t key, const void *data, size_t size,
                           QuernError *err);

/* The latest record of this key and size, or NULL. It is mapped until the journal closes, and need
 * not be aligned. */
const uint8_t *qn_journal_find(const Journal *journal, uint64_t key, size_t size);
