/* What the parts of the hub client share.
 *
 * In the cache, models--OWNER--NAME/snapshots/COMMIT/FILE links to blobs/HASH, and refs/main holds
 * the commit. */
#pragma once

#include "base/file.h"
#include "format/json.h"
#include "hub/http.h"
#include "hub/hub.h"

enum { COMMIT_DIGITS = 40, MAX_TOKEN = 4096 };

/* What the environment says about talking to the hub. */
typedef struct HubAccess {
    char endpoint[PATH_MAX]; /* as messages may show it */
    char login[PATH_MAX];    /* the "USER:PASSWORD@" that was taken out of it, or nothing */
    char token[MAX_TOKEN + 1];
    char token_source[PATH_MAX]; /* a variable or a file */
    bool token_withheld;
    int metadata_timeout, download_timeout; /* in seconds */
} HubAccess;

typedef struct Repo {
    const HubParams *params;
    char id[200];     /* "OWNER/NAME" */
    const char *type; /* NULL if none was asked for */
    char folder[PATH_MAX], locks[PATH_MAX], snapshot[PATH_MAX];
    char commit[COMMIT_DIGITS + 1];
    json_t *files; /* an object used as a set of names */

    bool online;
    bool has_fallback; /* the cache can serve, so a busy hub is not worth waiting for */
    bool gated;
    Http *http;
    HubAccess access;
} Repo;

/* hub.c */

bool qn_is_hex(const char *text, size_t n_digits);

/* Creates the folders that lead to a file. */
QuernStatus qn_make_parents(const char *path, QuernError *err);

void qn_hub_warn(const Repo *repo, const char *format, ...) PRINTF_LIKE(2, 3);

/* settings.c. Paths have PATH_MAX bytes. */

bool qn_hub_told_offline(const char **variable);
bool qn_hub_flag(const char *variable);

/* Expands a leading ~ or ~USER, and then $NAME and ${NAME}, as Python's os.path does. */
QuernStatus qn_hub_expand(char *path, const char *text, QuernError *err);

QuernStatus qn_hub_cache(char *path, QuernError *err);
QuernStatus qn_hub_read_access(Repo *repo, QuernError *err);

/* choose.c */

/* Whether any of the files may be a GGUF model. */
bool qn_hub_has_gguf(const Repo *repo);

/* The model of the type that was asked for, or of the default type; NULL if there is none. */
const char *qn_hub_choose_gguf(const Repo *repo, bool *named_whole);

/* The "mtp-" file that goes best with a model, which may be NULL; or NULL. */
const char *qn_hub_choose_head(const Repo *repo, const char *model);

/* Likewise, the vision file; NULL if there is no model. */
const char *qn_hub_choose_tower(const Repo *repo, const char *model);

/* Writes the names of the models, or else of the side files, each after a space. */
void qn_hub_name_ggufs(const Repo *repo, bool side_files, char *list, size_t capacity);

/* What the header shows a file to be, such as "an adapter"; NULL for a model. */
const char *qn_hub_side_kind(const char *path, bool vocab_only);

/* remote.c */

/* Asks the hub for the newest commit and its files. */
QuernStatus qn_hub_list(Repo *repo, QuernError *err);

/* Adds the token, and asks again while the hub is busy. `what` names the thing in messages. */
QuernStatus qn_hub_ask(Repo *repo, HttpRequest request, const char *what, QuernError *err);

void qn_hub_disconnect(Repo *repo);

/* download.c */

/* Puts a set of listed files in the snapshot, once it is sure that all can be had and will fit. */
QuernStatus qn_hub_download(Repo *repo, json_t *names, QuernError *err);
