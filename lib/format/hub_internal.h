/* What choosing a repository's files (hub.c) shares with downloading them (hub_remote.c).
 *
 * In the cache, models--OWNER--NAME/snapshots/COMMIT/FILE links to blobs/HASH, and refs/main holds
 * the commit. */
#pragma once

#include "base/file.h"
#include "format/hub.h"
#include "format/json.h"

enum { COMMIT_DIGITS = 40 };

typedef struct Repo {
    const HubParams *params;
    char id[200];     /* "OWNER/NAME" */
    const char *type; /* NULL if none was asked for */
    char home[PATH_MAX];
    char folder[PATH_MAX], locks[PATH_MAX], snapshot[PATH_MAX];
    char commit[COMMIT_DIGITS + 1];
    json_t *files; /* an object used as a set of names */

    bool online;
    struct Http *http;
    char endpoint[PATH_MAX], token[4096];
} Repo;

bool qn_is_hex(const char *text, size_t n_digits);

/* Creates the folders that lead to a file. */
QuernStatus qn_make_parents(const char *path, QuernError *err);

/* Sets `text` to the first word of a file, or to nothing if it cannot be read. */
void qn_read_word(char *text, size_t capacity, const char *path);

/* Asks the hub for the newest commit and its files. */
QuernStatus qn_hub_list(Repo *repo, QuernError *err);

/* Puts a listed file at `path`, its place in the snapshot. */
QuernStatus qn_hub_download(Repo *repo, const char *name, const char *path, QuernError *err);

void qn_hub_disconnect(Repo *repo);
