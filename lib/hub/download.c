/* Downloading files into the cache. */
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
#include <sys/statvfs.h>
#include <unistd.h>

#include "base/os.h"
#include "hub/internal.h"

/* The hub's file store answers 400 when asked for hundreds of gigabytes at once. Each range costs a
 * request from the quota, so they are not small. */
enum { RANGE_BYTES = 1 << 30 };

/* What the hub says of a file. */
typedef struct RemoteFile {
    const char *name;
    char hash[2 * SHA256_DIGEST_SIZE + 1]; /* names its blob */
    uint64_t size;
    bool linked_hash, linked_size; /* the hub gave them itself, before it redirected */
} RemoteFile;

typedef struct Download {
    Repo *repo;
    const RemoteFile *entry;
    char url[PATH_MAX], blob[PATH_MAX], partial[PATH_MAX];
    uint64_t done;
    int fd;
} Download;

/* This sees every reply of a redirect, and no later server may overrule the hub. */
static void take_header(void *user, const char *name, const char *value) {
    RemoteFile *e = user;
    const bool hash = !strcasecmp(name, "x-linked-etag"), size = !strcasecmp(name, "x-linked-size");
    if (!e->linked_hash && (hash || !strcasecmp(name, "etag"))) {
        value += strspn(value, "W/\"");
        snprintf(e->hash, sizeof(e->hash), "%.*s", (int)strcspn(value, "\""), value);
    }
    if (!e->linked_size && (size || !strcasecmp(name, "content-length")))
        e->size = strtoull(value, NULL, 10);
    e->linked_hash |= hash;
    e->linked_size |= size;
}

static QuernStatus file_url(char *url, const Repo *repo, const char *name, QuernError *err) {
    char escaped[PATH_MAX];
    TRY(qn_http_escape(repo->http, escaped, name, err));
    return qn_path(url, err, "%s/%s/resolve/%s/%s", repo->access.endpoint, repo->id, repo->commit,
                   escaped);
}

static QuernStatus describe(Repo *repo, RemoteFile *e, const char *name, QuernError *err) {
    char url[PATH_MAX], what[PATH_MAX];
    *e = (RemoteFile){name, .size = UINT64_MAX};
    TRY(file_url(url, repo, name, err));
    TRY(qn_path(what, err, "%s/%s", repo->id, name));
    const HttpRequest request = {url, .timeout = repo->access.metadata_timeout,
                                 .header = take_header, .user = e};
    const QuernStatus status = qn_hub_ask(repo, request, what, err);
    if (!e->linked_hash || !e->linked_size) TRY(status); /* a file store may refuse HEAD */
    if (e->size > INT64_MAX || !(qn_is_hex(e->hash, 40) || qn_is_hex(e->hash, 64)))
        return FAIL(err, QUERN_ERR_FORMAT, "%s: the reply lacks the file's size or hash", url);
    return QUERN_OK;
}

static QuernStatus prepare(Download *d, Repo *repo, const RemoteFile *e, QuernError *err) {
    *d = (Download){.repo = repo, .entry = e};
    TRY(file_url(d->url, repo, e->name, err));
    TRY(qn_path(d->blob, err, "%s/blobs/%s", repo->folder, e->hash));
    TRY(qn_path(d->partial, err, "%s.incomplete", d->blob));
    return qn_make_parents(d->blob, err);
}

static bool has_blob(const Download *d) {
    struct stat info;
    return !stat(d->blob, &info) && (uint64_t)info.st_size == d->entry->size;
}

static QuernStatus check_space(Repo *repo, const RemoteFile *entries, size_t count,
                               QuernError *err) {
    double needed = 0;
    for (size_t i = 0; i < count; i++) {
        Download d;
        struct stat partial;
        TRY(prepare(&d, repo, &entries[i], err));
        const uint64_t found = stat(d.partial, &partial) ? 0 : partial.st_size;
        if (!has_blob(&d)) needed += (double)(entries[i].size - MIN(found, entries[i].size));
    }
    struct statvfs disk;
    /* Some network file systems give no size at all. */
    if (statvfs(repo->folder, &disk) || !disk.f_blocks) return QUERN_OK;
    const double room = (double)disk.f_bavail * (double)disk.f_frsize;
    if (needed <= room) return QUERN_OK;
    qn_error_set(err, QUERN_ERR_IO, "%s: needs %.0f MB, but %s has room for %.0f MB", repo->id,
                 needed / 1e6, repo->folder, room / 1e6);
    qn_error_hint(err, "free some space, or set HF_HUB_CACHE to a folder on another disk");
    return QUERN_ERR_IO;
}

static QuernStatus take_bytes(void *user, uint64_t at, const void *data, size_t size,
                              QuernError *err) {
    Download *d = user;
    if (at + size > d->entry->size)
        return FAIL(err, QUERN_ERR_FORMAT, "%s: is longer than the %" PRIu64 " bytes announced",
                    d->url, d->entry->size);
    for (d->done = at; d->done < at + size;) {
        const size_t used = d->done - at;
        const ssize_t n = pwrite(d->fd, (const char *)data + used, size - used, (off_t)d->done);
        if (n < 0) return FAIL_ERRNO(err, "%s", d->partial);
        d->done += n;
    }
    const HubParams *params = d->repo->params;
    if (params->progress && !qn_hub_flag("HF_HUB_DISABLE_PROGRESS_BARS"))
        params->progress(params->user, d->entry->name, d->done, d->entry->size);
    return QUERN_OK;
}

/* Asks for one range after another, for as long as each try gets further than the last. */
static QuernStatus transfer(Download *d, QuernError *err) {
    const uint64_t size = d->entry->size;
    while (d->done < size) {
        const uint64_t start = d->done;
        const bool whole = !start && size <= RANGE_BYTES;
        const HttpRequest request = {.url = d->url,
                                     .offset = start,
                                     .length = whole ? 0 : MIN(size - start, RANGE_BYTES),
                                     .timeout = d->repo->access.download_timeout,
                                     .body = take_bytes,
                                     .user = d};
        const QuernStatus status = qn_hub_ask(d->repo, request, d->entry->name, err);
        if (d->done > start && status != QUERN_ERR_FORMAT) continue;
        TRY(status);
        return FAIL(err, QUERN_ERR_IO, "%s: incomplete: %" PRIu64 " of %" PRIu64 " bytes came",
                    d->url, d->done, size);
    }
    return QUERN_OK;
}

/* Large files are named by their SHA-256, and the others as Git names them. */
static QuernStatus check_hash(const Download *d, QuernError *err) {
    const bool git = strlen(d->entry->hash) == 2 * SHA1_DIGEST_SIZE;
    const struct nettle_hash *hash = git ? &nettle_sha1 : &nettle_sha256;
    union {
        struct sha1_ctx sha1;
        struct sha256_ctx sha256;
    } state;
    char text[sizeof(d->entry->hash)];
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
    if (!strcmp(text, d->entry->hash)) return QUERN_OK;
    return FAIL(err, QUERN_ERR_FORMAT, "%s: arrived damaged: its hash is %s, not %s", d->url, text,
                d->entry->hash);
}

static QuernStatus complete_partial(Download *d, QuernError *err) {
    if (ftruncate(d->fd, (off_t)d->done)) return FAIL_ERRNO(err, "%s", d->partial);
    TRY(transfer(d, err));
    TRY(check_hash(d, err));
    if (qn_os_sync(d->fd) || rename(d->partial, d->blob)) return FAIL_ERRNO(err, "%s", d->blob);
    return QUERN_OK;
}

static QuernStatus fetch_blob(Download *d, QuernError *err) {
    d->fd = open(d->partial, O_WRONLY | O_CREAT | O_CLOEXEC, 0666);
    if (d->fd < 0) return FAIL_ERRNO(err, "%s", d->partial);
    const uint64_t found = lseek(d->fd, 0, SEEK_END);
    d->done = found <= d->entry->size ? found : 0;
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

static QuernStatus link_blob(const Download *d, bool is_new, QuernError *err) {
    char up[PATH_MAX] = "../..", target[PATH_MAX], path[PATH_MAX];
    TRY(qn_path(path, err, "%s/%s", d->repo->snapshot, d->entry->name));
    for (const char *c = d->entry->name; (c = strchr(c, '/')); c++) {
        TRY(qn_path(target, err, "../%s", up));
        memcpy(up, target, sizeof(up));
    }
    TRY(qn_path(target, err, "%s/blobs/%s", up, d->entry->hash));
    TRY(qn_make_parents(path, err));
    if (!access(path, F_OK)) return QUERN_OK; /* another process was first */
    unlink(path);                             /* a link whose blob was deleted */
    if (!qn_hub_flag("HF_HUB_DISABLE_SYMLINKS")) {
        if (!symlink(target, path)) return QUERN_OK;
        if (errno != EPERM) return FAIL_ERRNO(err, "%s", path);
    }
    /* Without symbolic links the blob itself goes in the snapshot, unless others may link to it. */
    if (!is_new && !linkat(AT_FDCWD, d->blob, AT_FDCWD, path, AT_SYMLINK_FOLLOW)) return QUERN_OK;
    return rename(d->blob, path) ? FAIL_ERRNO(err, "%s", path) : QUERN_OK;
}

static QuernStatus download(Repo *repo, const RemoteFile *entry, QuernError *err) {
    Download d;
    char lock_path[PATH_MAX];
    TRY(prepare(&d, repo, entry, err));
    TRY(qn_path(lock_path, err, "%s/%s.lock", repo->locks, entry->hash));
    TRY(qn_make_parents(lock_path, err));
    const int lock = open(lock_path, O_RDWR | O_CREAT | O_CLOEXEC, 0666);
    if (lock < 0) return FAIL_ERRNO(err, "%s", lock_path);
    flock(lock, LOCK_EX); /* where locks do not work, the hash still catches a collision */
    const bool is_new = !has_blob(&d);
    QuernStatus status = is_new ? fetch_blob(&d, err) : QUERN_OK;
    if (!status) status = link_blob(&d, is_new, err);
    close(lock);
    return status;
}

static QuernStatus download_all(Repo *repo, json_t *names, RemoteFile *entries, QuernError *err) {
    size_t count = 0;
    const char *name;
    json_t *unused;
    json_object_foreach(names, name, unused) {
        TRY(describe(repo, &entries[count++], name, err));
    }
    TRY(check_space(repo, entries, count, err));
    for (size_t i = 0; i < count; i++) TRY(download(repo, &entries[i], err));
    return QUERN_OK;
}

QuernStatus qn_hub_download(Repo *repo, json_t *names, QuernError *err) {
    RemoteFile *entries = calloc(json_object_size(names), sizeof(*entries));
    const QuernStatus status = entries ? download_all(repo, names, entries, err) : FAIL_MEMORY(err);
    free(entries);
    return status;
}
