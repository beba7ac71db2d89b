/* Gathering the files that make up a model, from the hub's list or the cache's. */
#include <ctype.h>
#include <errno.h>
#include <fnmatch.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/output.h"
#include "format/gguf_internal.h"
#include "format/safetensors.h"
#include "hub/internal.h"

enum { MAX_DEPTH = 16 }; /* of folders in a snapshot */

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

void qn_hub_warn(const Repo *repo, const char *format, ...) {
    char message[2048];
    va_list args;
    va_start(args, format);
    vsnprintf(message, sizeof(message), format, args);
    va_end(args);
    if (repo->params->warn) repo->params->warn(repo->params->user, message);
}

/* Sets `text` to the first word of a file, or to nothing if it cannot be read. */
static void read_word(char *text, size_t capacity, const char *path) {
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
    const char *file = repo->params->file;
    if (file && *file) repo->type = file;
    return QUERN_OK;
}

static QuernStatus locate_cache(Repo *repo, QuernError *err) {
    char cache[PATH_MAX], name[PATH_MAX];
    TRY(qn_hub_cache(cache, err));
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

/* Adds a file to `missing`, unless the snapshot has it. */
static QuernStatus want(const Repo *repo, json_t *missing, const char *name, QuernError *err) {
    if (!qn_path_stays_inside(name))
        return FAIL(err, QUERN_ERR_FORMAT, "%s: the file name '%s' leads outside the repository",
                    repo->id, name);
    for (const char *c = name; *c; c++)
        if (iscntrl((uint8_t)*c))
            return FAIL(err, QUERN_ERR_FORMAT, "%s: the file name '%s' has a control character",
                        repo->id, name);
    char path[PATH_MAX];
    TRY(qn_path(path, err, "%s/%s", repo->snapshot, name));
    if (!access(path, F_OK)) return QUERN_OK;
    if (!repo->online) return not_cached(repo, name, err);
    return add_name(missing, path, name) ? QUERN_OK : FAIL_MEMORY(err);
}

static QuernStatus fetch_wanted(Repo *repo, json_t *missing, QuernError *err) {
    if (json_object_size(missing)) TRY(qn_hub_download(repo, missing, err));
    json_object_clear(missing);
    return QUERN_OK;
}

/* Checkpoints */

/* sentence-transformers lets modules.json name any folder. A damaged list is its reader's to
 * report. */
static QuernStatus want_modules(const Repo *repo, json_t *missing, QuernError *err) {
    char path[PATH_MAX];
    MappedFile file;
    json_auto_t *modules = NULL;
    TRY(qn_path(path, err, "%s/modules.json", repo->snapshot));
    if (qn_file_map(&file, path, NULL)) return QUERN_OK;
    qn_json_parse(&modules, file.data, file.size, path, NULL);
    qn_file_unmap(&file);
    for (size_t i = 0; i < json_array_size(modules); i++) {
        const char *folder = json_string_value(json_object_get(json_array_get(modules, i), "path"));
        TRY(qn_path(path, err, "%s/config.json", folder ? folder : ""));
        if (has_file(repo, path)) TRY(want(repo, missing, path, err));
        TRY(qn_path(path, err, "%s/" SAFE_SINGLE_NAME, folder ? folder : ""));
        const bool is_dense = !fnmatch("[0-9]_Dense/*", path, 0) && !repo->params->vocab_only;
        if (is_dense && has_file(repo, path)) TRY(want(repo, missing, path, err));
    }
    return QUERN_OK;
}

static QuernStatus want_weights(Repo *repo, json_t *missing, QuernError *err) {
    if (!has_file(repo, SAFE_INDEX_NAME)) {
        if (has_file(repo, SAFE_SINGLE_NAME) || !repo->online)
            return want(repo, missing, SAFE_SINGLE_NAME, err);
        return FAIL(err, QUERN_ERR_UNSUPPORTED, "%s: has no safetensors or GGUF weights", repo->id);
    }
    json_auto_t *index = NULL;
    json_t *file;
    const char *tensor;
    TRY(want(repo, missing, SAFE_INDEX_NAME, err));
    TRY(fetch_wanted(repo, missing, err));
    TRY(qn_json_load_optional(&index, repo->snapshot, SAFE_INDEX_NAME, err));
    json_object_foreach(json_object_get(index, "weight_map"), tensor, file) {
        if (json_is_string(file)) TRY(want(repo, missing, json_string_value(file), err));
    }
    return QUERN_OK;
}

static QuernStatus fetch_checkpoint(Repo *repo, json_t *missing, char *path, QuernError *err) {
    const HubParams *params = repo->params;
    const char *name;
    json_t *unused;
    json_object_foreach(repo->files, name, unused) {
        if (qn_is_checkpoint_file(name)) TRY(want(repo, missing, name, err));
    }
    TRY(fetch_wanted(repo, missing, err));
    TRY(want_modules(repo, missing, err));
    TRY(fetch_wanted(repo, missing, err));

    if (!params->vocab_only) TRY(want_weights(repo, missing, err));
    if (params->vet && json_object_size(missing))
        TRY(params->vet(params->user, repo->snapshot, err));
    TRY(fetch_wanted(repo, missing, err));
    return qn_path(path, err, "%s", repo->snapshot);
}

/* GGUF files */

static QuernStatus no_such_gguf(const Repo *repo, QuernError *err) {
    char models[800], side_files[120];
    qn_hub_name_ggufs(repo, false, models, sizeof(models));
    qn_hub_name_ggufs(repo, true, side_files, sizeof(side_files));
    if (!repo->online)
        not_cached(repo, repo->type ? repo->type : "the model", err);
    else if (repo->type)
        qn_error_set(err, QUERN_ERR_IO, "%s: has no GGUF file of type %s%s%s", repo->id, repo->type,
                     *models ? "; it has" : "", models);
    else
        qn_error_set(err, QUERN_ERR_IO, "%s: holds %s GGUF model", repo->id,
                     repo->params->kind == HUB_GGUF ? "no" : "neither a checkpoint nor a");

    if (*side_files)
        qn_error_hint(err, "a side file needs its whole name after the colon:%s", side_files);
    else if (repo->params->kind == HUB_GGUF && has_file(repo, "config.json") && !*models)
        qn_error_hint(err, "quern-convert makes one from its checkpoint");
    else if (repo->type && !*models)
        qn_error_hint(err, "leave out ':%s' to fetch a checkpoint", repo->type);
    return QUERN_ERR_IO;
}

static bool wants_side_file(const Repo *repo) {
    return repo->params->head || repo->params->tower;
}

static QuernStatus fetch_gguf(Repo *repo, json_t *missing, char *path, QuernError *err) {
    const bool vocab_only = repo->params->vocab_only;
    bool named_whole;
    const char *chosen = qn_hub_choose_gguf(repo, &named_whole);
    if (wants_side_file(repo)) {
        *path = '\0';
        chosen = (repo->params->head ? qn_hub_choose_head : qn_hub_choose_tower)(repo, chosen);
        if (!chosen) return QUERN_OK;
    }
    if (!chosen) return no_such_gguf(repo, err);

    char first[PATH_MAX], later[PATH_MAX];
    size_t shard, n_shards = 0;
    qn_gguf_shard_suffix(chosen, &shard, &n_shards);
    TRY(n_shards ? qn_gguf_shard_path(first, chosen, 0, n_shards, err)
                 : qn_path(first, err, "%s", chosen));
    TRY(want(repo, missing, first, err));
    for (shard = 1; shard < n_shards && !vocab_only; shard++) {
        TRY(qn_gguf_shard_path(later, first, shard, n_shards, err));
        TRY(want(repo, missing, later, err));
    }
    TRY(fetch_wanted(repo, missing, err));
    TRY(qn_path(path, err, "%s/%s", repo->snapshot, first));

    const char *kind =
        named_whole || wants_side_file(repo) ? NULL : qn_hub_side_kind(path, vocab_only);
    if (!kind) return QUERN_OK;
    qn_error_set(err, QUERN_ERR_FORMAT, "%s: %s is %s, not a model", repo->id, first, kind);
    qn_error_hint(err, "give a model's type, or any file's whole name, after a colon");
    return QUERN_ERR_FORMAT;
}

/* The hub or the cache */

static QuernStatus fetch_model(Repo *repo, char *path, QuernError *err) {
    json_auto_t *missing = json_object();
    if (!missing) return FAIL_MEMORY(err);
    /* Many GGUF repositories also carry a config.json. */
    const bool has_weights = has_file(repo, SAFE_INDEX_NAME) || has_file(repo, SAFE_SINGLE_NAME);
    const bool is_checkpoint =
        !repo->type && has_file(repo, "config.json") && (has_weights || !qn_hub_has_gguf(repo));
    if (is_checkpoint && repo->params->kind != HUB_GGUF)
        return fetch_checkpoint(repo, missing, path, err);
    if (repo->params->kind != HUB_CHECKPOINT) return fetch_gguf(repo, missing, path, err);

    if (!repo->online) return not_cached(repo, "the checkpoint", err);
    qn_error_set(err, QUERN_ERR_UNSUPPORTED, "%s: holds no checkpoint", repo->id);
    if (qn_hub_has_gguf(repo)) qn_error_hint(err, "its GGUF files need no converting");
    return QUERN_ERR_UNSUPPORTED;
}

static QuernStatus place_snapshot(Repo *repo, QuernError *err) {
    return qn_path(repo->snapshot, err, "%s/snapshots/%s", repo->folder, repo->commit);
}

static QuernStatus fetch_cached(Repo *repo, const char *ref, char *path, QuernError *err) {
    read_word(repo->commit, sizeof(repo->commit), ref);
    if (!qn_is_hex(repo->commit, COMMIT_DIGITS)) return not_cached(repo, "the model", err);
    TRY(place_snapshot(repo, err));
    if (!qn_visit_files(repo->snapshot, MAX_DEPTH, add_name, repo->files)) return FAIL_MEMORY(err);
    return fetch_model(repo, path, err);
}

static QuernStatus write_ref(const Repo *repo, const char *ref, QuernError *err) {
    char old[sizeof(repo->commit)];
    read_word(old, sizeof(old), ref);
    if (!strcmp(old, repo->commit)) return QUERN_OK; /* the cache may be read-only */
    OutputFile *file;
    TRY(qn_make_parents(ref, err));
    TRY(qn_output_open(&file, ref, NULL, 0, err));
    QuernStatus status = qn_output_write(file, repo->commit, COMMIT_DIGITS, err);
    if (!status) status = qn_output_commit(file, err);
    qn_output_close(file);
    return status;
}

static QuernStatus fetch(Repo *repo, const char *spec, char *path, QuernError *err) {
    char ref[PATH_MAX];
    TRY(parse_spec(repo, spec, err));
    if (repo->type && repo->params->kind == HUB_CHECKPOINT)
        return FAIL(err, QUERN_ERR_ARGUMENT,
                    "'%s': a checkpoint is needed, and ':%s' asks for a GGUF file", spec,
                    repo->type);
    TRY(locate_cache(repo, err));
    TRY(qn_path(ref, err, "%s/refs/main", repo->folder));
    const char *variable;
    const bool told_offline = qn_hub_told_offline(&variable);
    if (told_offline || repo->params->offline) {
        const QuernStatus status = fetch_cached(repo, ref, path, err);
        if (status && told_offline) qn_error_hint(err, "unset %s to download it", variable);
        return status;
    }

    QuernError cause;
    repo->has_fallback = !fetch_cached(repo, ref, path, NULL);
    json_object_clear(repo->files);
    if (qn_hub_list(repo, &cause)) {
        if (!repo->has_fallback) {
            if (err) *err = cause;
            return cause.status;
        }
        qn_hub_warn(repo, "%s; using the cached copy", cause.message);
        return QUERN_OK;
    }
    /* A side file must not move the ref to a commit whose model was never fetched. */
    const bool keeps_ref = wants_side_file(repo) && repo->has_fallback;
    repo->has_fallback = false;
    repo->online = true;
    TRY(place_snapshot(repo, err));
    TRY(fetch_model(repo, path, err));
    /* Last, so that a broken download leaves the older commit usable offline. */
    return keeps_ref ? QUERN_OK : write_ref(repo, ref, err);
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
