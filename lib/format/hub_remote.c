/* Talking to the hub: listing a repository, and downloading a file into the cache. */
#include "config.h"
#include "format/hub_internal.h"

#if QN_HAVE_CURL

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <nettle/base16.h>
#include <nettle/nettle-meta.h>
#include <nettle/sha1.h>
#include <nettle/sha2.h>
#include <nettle/version.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "format/http.h"

static QuernStatus read_settings(Repo *repo, QuernError *err) {
    const char *endpoint = getenv("HF_ENDPOINT"), *token = getenv("HF_TOKEN");
    if (!endpoint || !*endpoint) endpoint = "https://huggingface.co";
    if (strncmp(endpoint, "https://", 8) != 0 && strncmp(endpoint, "http://", 7) != 0)
        return FAIL(err, QUERN_ERR_IO, "HF_ENDPOINT: '%s' is not an http or https URL", endpoint);
    size_t length = strlen(endpoint);
    while (endpoint[length - 1] == '/') length--;
    TRY(qn_path(repo->endpoint, err, "%.*s", (int)length, endpoint));

    /* One word, so that a stray line end cannot start another header. */
    if (token && sscanf(token, "%4095s", repo->token) == 1) return QUERN_OK;
    char path[PATH_MAX];
    TRY(qn_path(path, err, "%s/token", repo->home));
    qn_read_word(repo->token, sizeof(repo->token), path);
    return QUERN_OK;
}

static QuernStatus ask(Repo *repo, HttpRequest request, const char *what, QuernError *err) {
    long code;
    request.token = *repo->token ? repo->token : NULL;
    TRY(qn_http_request(repo->http, &request, &code, err));
    if (code == 200 || code == 206) return QUERN_OK;
    const bool denied = code == 401 || code == 403;
    qn_error_set(err, QUERN_ERR_IO, "%s: %s (HTTP %ld from %s)", what,
                 denied        ? "access denied"
                 : code == 404 ? "not found"
                               : "the request failed",
                 code, repo->endpoint);
    if (denied || code == 404)
        qn_error_hint(err, "check the name; a private or gated model needs HF_TOKEN set to a "
                           "token with access to it");
    return QUERN_ERR_IO;
}

typedef struct Page {
    char *text;
    size_t size, capacity;
} Page;

static QuernStatus take_page(void *user, uint64_t at, const void *data, size_t size,
                             QuernError *err) {
    Page *page = user;
    page->size = at + size;
    if (page->size > JSON_MAX_BYTES)
        return FAIL(err, QUERN_ERR_FORMAT, "the hub's reply: is over %d bytes", JSON_MAX_BYTES);
    if (page->size >= page->capacity) {
        char *text = realloc(page->text, page->capacity = 2 * page->size + 1);
        if (!text) return FAIL_MEMORY(err);
        page->text = text;
    }
    memcpy(page->text + at, data, size);
    return QUERN_OK;
}

static QuernStatus read_listing(Repo *repo, const json_t *info, const char *url, QuernError *err) {
    const char *commit = json_string_value(json_object_get(info, "sha"));
    if (!commit || !qn_is_hex(commit, COMMIT_DIGITS))
        return FAIL(err, QUERN_ERR_FORMAT, "%s: the reply names no commit", url);
    memcpy(repo->commit, commit, sizeof(repo->commit));
    const json_t *siblings = json_object_get(info, "siblings");
    for (size_t i = 0; i < json_array_size(siblings); i++) {
        const char *name =
            json_string_value(json_object_get(json_array_get(siblings, i), "rfilename"));
        if (name && json_object_set_new(repo->files, name, json_null())) return FAIL_MEMORY(err);
    }
    return QUERN_OK;
}

QuernStatus qn_hub_list(Repo *repo, QuernError *err) {
    char url[PATH_MAX];
    TRY(read_settings(repo, err));
    TRY(qn_http_open(&repo->http, err));
    TRY(qn_path(url, err, "%s/api/models/%s/revision/main", repo->endpoint, repo->id));
    Page page = {0};
    json_t *info = NULL;
    QuernStatus status =
        ask(repo, (HttpRequest){url, .body = take_page, .user = &page}, repo->id, err);
    if (!status) status = qn_json_parse(&info, page.text, page.size, url, err);
    if (!status) status = read_listing(repo, info, url, err);
    json_decref(info);
    free(page.text);
    return status;
}

void qn_hub_disconnect(Repo *repo) {
    qn_http_close(repo->http);
}

typedef struct Download {
    Repo *repo;
    const char *name;
    char url[PATH_MAX], blob[PATH_MAX], partial[PATH_MAX];
    char hash[2 * SHA256_DIGEST_SIZE + 1];
    bool linked_hash, linked_size; /* the hub gave them itself, before it redirected */
    uint64_t size, done;
    int fd;
} Download;

/* This sees every reply of a redirect, and no later server may overrule the hub. */
static void take_header(void *user, const char *name, const char *value) {
    Download *d = user;
    const bool hash = !strcasecmp(name, "x-linked-etag"), size = !strcasecmp(name, "x-linked-size");
    if (!d->linked_hash && (hash || !strcasecmp(name, "etag"))) {
        value += strspn(value, "W/\"");
        snprintf(d->hash, sizeof(d->hash), "%.*s", (int)strcspn(value, "\""), value);
    }
    if (!d->linked_size && (size || !strcasecmp(name, "content-length")))
        d->size = strtoull(value, NULL, 10);
    d->linked_hash |= hash;
    d->linked_size |= size;
}

/* Learns the file's size and hash, which names its blob. */
static QuernStatus describe(Download *d, QuernError *err) {
    Repo *repo = d->repo;
    char name[PATH_MAX];
    TRY(qn_http_escape(repo->http, name, d->name, err));
    TRY(qn_path(d->url, err, "%s/%s/resolve/%s/%s", repo->endpoint, repo->id, repo->commit, name));
    TRY(qn_path(name, err, "%s/%s", repo->id, d->name));
    const QuernStatus status =
        ask(repo, (HttpRequest){d->url, .header = take_header, .user = d}, name, err);
    if (!d->linked_hash || !d->linked_size) TRY(status); /* a file store may refuse HEAD */
    if (d->size == UINT64_MAX || !(qn_is_hex(d->hash, 40) || qn_is_hex(d->hash, 64)))
        return FAIL(err, QUERN_ERR_FORMAT, "%s: the reply lacks the file's size or hash", d->url);
    TRY(qn_path(d->blob, err, "%s/blobs/%s", repo->folder, d->hash));
    return qn_path(d->partial, err, "%s.incomplete", d->blob);
}

static QuernStatus take_bytes(void *user, uint64_t at, const void *data, size_t size,
                              QuernError *err) {
    Download *d = user;
    if (at + size > d->size)
        return FAIL(err, QUERN_ERR_FORMAT, "%s: is longer than the %" PRIu64 " bytes announced",
                    d->url, d->size);
    for (d->done = at; d->done < at + size;) {
        const size_t used = d->done - at;
        const ssize_t n = pwrite(d->fd, (const char *)data + used, size - used, (off_t)d->done);
        if (n < 0) return FAIL_ERRNO(err, "%s", d->partial);
        d->done += n;
    }
    const HubParams *params = d->repo->params;
    if (params->progress) params->progress(params->user, d->name, d->done, d->size);
    return QUERN_OK;
}

/* Reconnects for as long as each try gets further than the last. */
static QuernStatus transfer(Download *d, QuernError *err) {
    while (d->done < d->size) {
        const uint64_t start = d->done;
        const HttpRequest request = {d->url, .offset = start, .body = take_bytes, .user = d};
        const QuernStatus status = ask(d->repo, request, d->name, err);
        if (d->done > start && status != QUERN_ERR_FORMAT) continue;
        TRY(status);
        return FAIL(err, QUERN_ERR_IO, "%s: incomplete: %" PRIu64 " of %" PRIu64 " bytes came",
                    d->url, d->done, d->size);
    }
    return QUERN_OK;
}

/* Large files are named by their SHA-256, and the others as Git names them. */
static QuernStatus check_hash(const Download *d, QuernError *err) {
    const bool git = strlen(d->hash) == 2 * SHA1_DIGEST_SIZE;
    const struct nettle_hash *hash = git ? &nettle_sha1 : &nettle_sha256;
    union {
        struct sha1_ctx sha1;
        struct sha256_ctx sha256;
    } state;
    char text[sizeof(d->hash)];
    MappedFile file;
    TRY(qn_file_map(&file, d->partial, err));
    hash->init(&state);
    if (git) hash->update(&state, sprintf(text, "blob %zu", file.size) + 1, (uint8_t *)text);
    for (size_t at = 0, size; at < file.size; at += size) {
        size = MIN(file.size - at, 16 << 20);
        hash->update(&state, size, file.data + at);
        qn_file_release(file.data + at, size);
    }
    qn_file_unmap(&file);

    uint8_t digest[SHA256_DIGEST_SIZE];
#if NETTLE_VERSION_MAJOR < 4
    hash->digest(&state, hash->digest_size, digest);
#else
    hash->digest(&state, digest);
#endif
    base16_encode_update(text, hash->digest_size, digest);
    text[2 * hash->digest_size] = '\0';
    if (!strcmp(text, d->hash)) return QUERN_OK;
    return FAIL(err, QUERN_ERR_FORMAT, "%s: arrived damaged: its hash is %s, not %s", d->url, text,
                d->hash);
}

static QuernStatus complete_partial(Download *d, QuernError *err) {
    if (ftruncate(d->fd, (off_t)d->done)) return FAIL_ERRNO(err, "%s", d->partial);
    TRY(transfer(d, err));
    TRY(check_hash(d, err));
    return fsync(d->fd) || rename(d->partial, d->blob) ? FAIL_ERRNO(err, "%s", d->blob) : QUERN_OK;
}

static QuernStatus fetch_blob(Download *d, QuernError *err) {
    struct stat info;
    if (!stat(d->blob, &info) && (uint64_t)info.st_size == d->size) return QUERN_OK;
    TRY(qn_make_parents(d->partial, err));
    d->fd = open(d->partial, O_WRONLY | O_CREAT | O_CLOEXEC, 0666);
    if (d->fd < 0) return FAIL_ERRNO(err, "%s", d->partial);
    const uint64_t found = lseek(d->fd, 0, SEEK_END);
    d->done = found <= d->size ? found : 0;
    QuernStatus status = complete_partial(d, err);
    if (status == QUERN_ERR_FORMAT && found) { /* the damage may be in what we found */
        d->done = 0;
        status = complete_partial(d, err);
    }
    if (status == QUERN_ERR_FORMAT) unlink(d->partial);
    if (status == QUERN_ERR_IO && d->done) qn_error_hint(err, "run it again to resume");
    close(d->fd);
    return status;
}

static QuernStatus link_blob(const Download *d, const char *path, QuernError *err) {
    char up[PATH_MAX] = "../..", target[PATH_MAX];
    for (const char *c = d->name; (c = strchr(c, '/')); c++) {
        TRY(qn_path(target, err, "../%s", up));
        memcpy(up, target, sizeof(up));
    }
    TRY(qn_path(target, err, "%s/blobs/%s", up, d->hash));
    TRY(qn_make_parents(path, err));
    if (!access(path, F_OK)) return QUERN_OK; /* another process was first */
    unlink(path);                             /* a link whose blob was deleted */
    if (!symlink(target, path)) return QUERN_OK;
    /* On a file system without links, the blob itself goes in the snapshot. */
    return errno == EPERM && !rename(d->blob, path) ? QUERN_OK : FAIL_ERRNO(err, "%s", path);
}

QuernStatus qn_hub_download(Repo *repo, const char *name, const char *path, QuernError *err) {
    Download d = {repo, name, .size = UINT64_MAX};
    char lock_path[PATH_MAX];
    TRY(describe(&d, err));
    TRY(qn_path(lock_path, err, "%s/%s.lock", repo->locks, d.hash));
    TRY(qn_make_parents(lock_path, err));
    const int lock = open(lock_path, O_RDWR | O_CREAT | O_CLOEXEC, 0666);
    if (lock < 0) return FAIL_ERRNO(err, "%s", lock_path);
    flock(lock, LOCK_EX); /* where locks do not work, the hash still catches a collision */
    QuernStatus status = fetch_blob(&d, err);
    if (!status) status = link_blob(&d, path, err);
    close(lock);
    return status;
}

#else

QuernStatus qn_hub_list(Repo *repo, QuernError *err) {
    return qn_hub_download(repo, NULL, NULL, err);
}

QuernStatus qn_hub_download(Repo *repo, const char *name, const char *path, QuernError *err) {
    (void)name, (void)path;
    qn_error_set(err, QUERN_ERR_UNSUPPORTED, "%s: this build of quern cannot download", repo->id);
    qn_error_hint(err, "install the headers of libcurl and Nettle, and build it again");
    return QUERN_ERR_UNSUPPORTED;
}

void qn_hub_disconnect(Repo *repo) {
    (void)repo;
}

#endif
