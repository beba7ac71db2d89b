/* Choosing which of a repository's files make up the model, from the hub's list or the cache's. */
#include <ctype.h>
#include <errno.h>
#include <fnmatch.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/output.h"
#include "format/gguf_internal.h"
#include "format/hub_internal.h"
#include "format/safetensors.h"

enum { MAX_DEPTH = 16 }; /* of folders in a snapshot */

/* Tried in turn when no type is asked for; the empty one matches any file. */
static const char *const default_types[] = {"Q4_K_M", "Q8_0", ""};

bool qn_is_hex(const char *text, size_t n_digits) {
    return strspn(text, "0123456789abcdef") == n_digits && !text[n_digits];
}

QuernStatus qn_make_parents(const char *path, QuernError *err) {
    for (const char *end = path; (end = strchr(end + 1, '/'));) {
        char folder[PATH_MAX];
        TRY(qn_path(folder, err, "%.*s", (int)(end - path), path));
        if (mkdir(folder, 0777) && errno != EEXIST) return FAIL_ERRNO(err, "%s", folder);
    }
    return QUERN_OK;
}

void qn_read_word(char *text, size_t capacity, const char *path) {
    FILE *file = fopen(path, "re");
    if (!file || !fgets(text, (int)capacity, file)) *text = '\0';
    text[strcspn(text, " \t\r\n")] = '\0';
    if (file) fclose(file);
}

static QuernStatus parse_spec(Repo *repo, const char *spec, QuernError *err) {
    static const char allowed[] =
        "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789._-/";
    const size_t length = strspn(spec, allowed);
    snprintf(repo->id, sizeof(repo->id), "%.*s", (int)length, spec);
    repo->type = spec[length] == ':' && spec[length + 1] ? spec + length + 1 : NULL;
    /* "--" stands for the slash in the cache. */
    if ((spec[length] && !repo->type) || length >= sizeof(repo->id) ||
        !qn_path_stays_inside(repo->id) || strchr(repo->id, '/') != strrchr(repo->id, '/') ||
        strstr(repo->id, "--"))
        return FAIL(err, QUERN_ERR_ARGUMENT, "'%s': is not of the form OWNER/NAME[:TYPE]", spec);
    return QUERN_OK;
}

/* Sets `path` to a variable's value, with "~/" expanded, or else to `base` and `rest`. */
static QuernStatus folder_setting(char *path, const char *variable, const char *base,
                                  const char *rest, QuernError *err) {
    const char *value = getenv(variable), *home = getenv("HOME");
    if (!value || !*value) return qn_path(path, err, "%s%s", base, *base ? rest : "");
    if (home && !strncmp(value, "~/", 2)) return qn_path(path, err, "%s%s", home, value + 1);
    return qn_path(path, err, "%s", value);
}

static QuernStatus locate_cache(Repo *repo, QuernError *err) {
    char user[PATH_MAX], caches[PATH_MAX], cache[PATH_MAX], name[PATH_MAX];
    TRY(folder_setting(user, "HOME", "", "", err));
    TRY(folder_setting(caches, "XDG_CACHE_HOME", user, "/.cache", err));
    TRY(folder_setting(repo->home, "HF_HOME", caches, "/huggingface", err));
    TRY(folder_setting(cache, "HF_HUB_CACHE", repo->home, "/hub", err));
    if (!*cache) return FAIL(err, QUERN_ERR_IO, "the hub cache: neither HF_HOME nor HOME is set");
    const int owner = (int)strcspn(repo->id, "/");
    TRY(repo->id[owner] ? qn_path(name, err, "%.*s--%s", owner, repo->id, repo->id + owner + 1)
                        : qn_path(name, err, "%s", repo->id));
    TRY(qn_path(repo->locks, err, "%s/.locks/models--%s", cache, name));
    return qn_path(repo->folder, err, "%s/models--%s", cache, name);
}

static QuernStatus not_cached(const Repo *repo, const char *what, QuernError *err) {
    return FAIL(err, QUERN_ERR_IO, "%s: %s is not in the cache, %s", repo->id, what, repo->folder);
}

static bool add_name(void *files, const char *path, const char *name) {
    (void)path;
    return !json_object_set_new_nocheck(files, name, json_null());
}

static bool has_file(const Repo *repo, const char *name) {
    return json_object_get(repo->files, name) != NULL;
}

static QuernStatus fetch_file(Repo *repo, const char *name, char *path, QuernError *err) {
    if (!qn_path_stays_inside(name))
        return FAIL(err, QUERN_ERR_FORMAT, "%s: the file name '%s' leads outside the repository",
                    repo->id, name);
    for (const char *c = name; *c; c++)
        if (iscntrl((uint8_t)*c))
            return FAIL(err, QUERN_ERR_FORMAT, "%s: the file name '%s' has a control character",
                        repo->id, name);
    TRY(qn_path(path, err, "%s/%s", repo->snapshot, name));
    if (!access(path, F_OK)) return QUERN_OK;
    return repo->online ? qn_hub_download(repo, name, path, err) : not_cached(repo, name, err);
}

static QuernStatus fetch_weights(Repo *repo, QuernError *err) {
    char path[PATH_MAX];
    if (!has_file(repo, SAFE_INDEX_NAME)) {
        if (has_file(repo, SAFE_SINGLE_NAME) || !repo->online)
            return fetch_file(repo, SAFE_SINGLE_NAME, path, err);
        return FAIL(err, QUERN_ERR_UNSUPPORTED, "%s: has no safetensors or GGUF weights", repo->id);
    }
    json_t *index, *file;
    const char *tensor;
    TRY(fetch_file(repo, SAFE_INDEX_NAME, path, err));
    TRY(qn_json_load(&index, path, err));
    QuernStatus status = QUERN_OK;
    json_object_foreach(json_object_get(index, "weight_map"), tensor, file) {
        if (!status && json_is_string(file))
            status = fetch_file(repo, json_string_value(file), path, err);
    }
    json_decref(index);
    return status;
}

static QuernStatus fetch_checkpoint(Repo *repo, char *path, QuernError *err) {
    const char *name;
    json_t *unused;
    json_object_foreach(repo->files, name, unused) {
        if (qn_is_checkpoint_file(name)) TRY(fetch_file(repo, name, path, err));
    }
    if (!repo->params->vocab_only) TRY(fetch_weights(repo, err));
    return qn_path(path, err, "%s", repo->snapshot);
}

/* Whether this is a model's only or first file, rather than a companion or a later shard. */
static bool starts_gguf_model(const char *name) {
    size_t shard = 0, n_shards;
    qn_gguf_shard_suffix(name, &shard, &n_shards);
    return !shard && !fnmatch("*.gguf", name, FNM_CASEFOLD) && !strcasestr(name, "mmproj") &&
           fnmatch("*imatrix.gguf", name, FNM_CASEFOLD) && fnmatch("imatrix*", name, FNM_CASEFOLD);
}

/* The type must be a whole word: F16 is not in "BF16", nor Q4_K in "Q4_K_M". */
static bool names_type(const char *name, const char *type) {
    const size_t length = strlen(type);
    for (const char *at = name; length && (at = strcasestr(at, type)); at++)
        if ((at == name || !isalnum((uint8_t)at[-1])) && strchr("-./", at[length])) return true;
    return !length;
}

/* Of several matches the shortest is the plainest: "m-Q4_0.gguf" rather than "m-x-Q4_0.gguf". */
static const char *find_gguf(const Repo *repo, const char *type) {
    const char *name, *best = NULL;
    json_t *unused;
    json_object_foreach(repo->files, name, unused) {
        if (!starts_gguf_model(name) || !names_type(name, type)) continue;
        if (!best || strlen(name) < strlen(best) ||
            (strlen(name) == strlen(best) && strcmp(name, best) < 0))
            best = name;
    }
    return best;
}

static QuernStatus no_such_gguf(const Repo *repo, QuernError *err) {
    if (!repo->online) return not_cached(repo, repo->type ? repo->type : "the model", err);
    if (!repo->type)
        return FAIL(err, QUERN_ERR_UNSUPPORTED, "%s: holds neither a checkpoint nor a GGUF model",
                    repo->id);
    char known[800] = "";
    size_t length = 0;
    const char *name;
    json_t *unused;
    json_object_foreach(repo->files, name, unused) {
        if (starts_gguf_model(name) && length < sizeof(known))
            length += snprintf(known + length, sizeof(known) - length, " %s", name);
    }
    qn_error_set(err, QUERN_ERR_IO, "%s: has no GGUF file of type %s%s%s", repo->id, repo->type,
                 length ? "; it has" : "", known);
    if (!length) qn_error_hint(err, "leave out ':%s' to fetch a checkpoint", repo->type);
    return QUERN_ERR_IO;
}

static QuernStatus fetch_gguf(Repo *repo, char *path, QuernError *err) {
    const char *first = repo->type ? find_gguf(repo, repo->type) : NULL;
    for (size_t i = 0; !repo->type && !first && i < COUNT(default_types); i++)
        first = find_gguf(repo, default_types[i]);
    if (!first) return no_such_gguf(repo, err);
    TRY(fetch_file(repo, first, path, err));

    size_t shard, n_shards;
    if (repo->params->vocab_only || !qn_gguf_shard_suffix(first, &shard, &n_shards))
        return QUERN_OK;
    for (shard = 1; shard < n_shards; shard++) {
        char name[PATH_MAX], shard_path[PATH_MAX];
        TRY(qn_gguf_shard_path(name, first, shard, n_shards, err));
        TRY(fetch_file(repo, name, shard_path, err));
    }
    return QUERN_OK;
}

static QuernStatus fetch_model(Repo *repo, char *path, QuernError *err) {
    /* Many GGUF repositories also carry a config.json. */
    const bool has_weights = has_file(repo, SAFE_INDEX_NAME) || has_file(repo, SAFE_SINGLE_NAME);
    if (!repo->type && has_file(repo, "config.json") && (has_weights || !find_gguf(repo, "")))
        return fetch_checkpoint(repo, path, err);
    return fetch_gguf(repo, path, err);
}

static QuernStatus place_snapshot(Repo *repo, QuernError *err) {
    return qn_path(repo->snapshot, err, "%s/snapshots/%s", repo->folder, repo->commit);
}

static QuernStatus fetch_cached(Repo *repo, const char *ref, char *path, QuernError *err) {
    qn_read_word(repo->commit, sizeof(repo->commit), ref);
    if (!qn_is_hex(repo->commit, COMMIT_DIGITS)) return not_cached(repo, "the model", err);
    TRY(place_snapshot(repo, err));
    json_object_clear(repo->files);
    if (!qn_visit_files(repo->snapshot, MAX_DEPTH, add_name, repo->files)) return FAIL_MEMORY(err);
    return fetch_model(repo, path, err);
}

static QuernStatus write_ref(const Repo *repo, const char *ref, QuernError *err) {
    char old[sizeof(repo->commit)];
    qn_read_word(old, sizeof(old), ref);
    if (!strcmp(old, repo->commit)) return QUERN_OK; /* the cache may be read-only */
    OutputFile *file;
    TRY(qn_make_parents(ref, err));
    TRY(qn_output_open(&file, ref, NULL, 0, err));
    QuernStatus status = qn_output_write(file, repo->commit, COMMIT_DIGITS, err);
    if (!status) status = qn_output_commit(file, err);
    qn_output_close(file);
    return status;
}

static bool told_offline(void) {
    static const char *const yes[] = {"1", "on", "yes", "true"};
    const char *value = getenv("HF_HUB_OFFLINE");
    for (size_t i = 0; value && i < COUNT(yes); i++)
        if (!strcasecmp(value, yes[i])) return true;
    return false;
}

static QuernStatus fetch(Repo *repo, const char *spec, char *path, QuernError *err) {
    char ref[PATH_MAX];
    TRY(parse_spec(repo, spec, err));
    TRY(locate_cache(repo, err));
    TRY(qn_path(ref, err, "%s/refs/main", repo->folder));
    if (told_offline()) {
        const QuernStatus status = fetch_cached(repo, ref, path, err);
        if (status) qn_error_hint(err, "unset HF_HUB_OFFLINE to download it");
        return status;
    }

    QuernError cause;
    if (qn_hub_list(repo, &cause)) {
        if (fetch_cached(repo, ref, path, NULL)) {
            if (err) *err = cause;
            return cause.status;
        }
        if (repo->params->warn) repo->params->warn(repo->params->user, cause.message);
        return QUERN_OK;
    }
    repo->online = true;
    TRY(place_snapshot(repo, err));
    TRY(fetch_model(repo, path, err));
    /* Last, so that a broken download leaves the older commit usable offline. */
    return write_ref(repo, ref, err);
}

QuernStatus qn_hub_fetch(char **path, const char *spec, const HubParams *params, QuernError *err) {
    static const HubParams defaults;
    Repo repo = {.params = params ? params : &defaults, .files = json_object()};
    char found[PATH_MAX];
    QuernStatus status = repo.files ? fetch(&repo, spec, found, err) : FAIL_MEMORY(err);
    *path = status ? NULL : strdup(found);
    if (!status && !*path) status = FAIL_MEMORY(err);
    qn_hub_disconnect(&repo);
    json_decref(repo.files);
    return status;
}
