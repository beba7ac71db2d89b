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

#include "base/file.h"

typedef struct Journal Journal;

/* Another fingerprint, and which of the records under it still hold. */
typedef struct Migration {
    uint64_t fingerprint;
    bool (*keeps)(const void *arg, const Journal *journal, uint64_t key);
    const void *arg;
} Migration;

/* Keeps the records of a file that has this version and fingerprint, up to the first damaged one,
 * and starts any other journal afresh, unless `migration`, which may be NULL, is for it. A file
 * that is no journal, or is in use, is refused. With a NULL path the file is a temporary one. */
QuernStatus qn_journal_open(Journal **journal, const char *path, uint64_t fingerprint,
                            const Migration *migration, QuernError *err);

/* Accepts NULL. The file is removed if that is asked for, or if it has no records. */
void qn_journal_close(Journal *journal, bool remove);

QuernStatus qn_journal_add(Journal *journal, uint64_t key, const void *data, size_t size,
                           QuernError *err);

/* The latest record of this key and size, or NULL. It is mapped until the journal closes, and need
 * not be aligned. */
const uint8_t *qn_journal_find(const Journal *journal, uint64_t key, size_t size);
