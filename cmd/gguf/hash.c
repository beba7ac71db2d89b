/* quern-gguf hash: printing a manifest in llama-gguf-hash's form, and checking one. */
#include <stdlib.h>

#include "cli/json_out.h"
#include "commands.h"
#include "common/input.h"
#include "format/gguf_hash.h"

enum { MAX_MANIFEST_BYTES = 256 << 20 };

typedef struct Hashes {
    const char *path;
    Gguf gguf;
    Hash whole, *each; /* the second is NULL if they are not wanted */
} Hashes;

static void show_progress(void *arg, size_t done, size_t total) {
    progress_show(((Hashes *)arg)->path, (double)done, (double)total);
}

static QuernStatus compute(Hashes *h, bool per_tensor, QuernError *err) {
    TRY(qn_gguf_open(&h->gguf, h->path, err));
    if (per_tensor && !(h->each = calloc(h->gguf.n_tensors + 1, sizeof(Hash))))
        return FAIL_MEMORY(err);
    const QuernStatus status = qn_gguf_hash(&h->gguf, &h->whole, h->each, show_progress, h, err);
    progress_clear();
    return status;
}

static void release(Hashes *h) {
    free(h->each);
    qn_gguf_close(&h->gguf);
}

static void print_line(const Hash *hash, const char *path, const char *tensor) {
    printf("sha256    %s  ", hash->digits);
    print_escaped(stdout, path, strlen(path));
    if (tensor) {
        putchar(':');
        print_escaped(stdout, tensor, strlen(tensor));
    }
    putchar('\n');
}

static QuernStatus print_hashes(const Hashes *h, QuernError *err) {
    const size_t n = h->each ? h->gguf.n_tensors : 0;
    if (!cli.json) {
        for (size_t i = 0; i < n; i++) print_line(&h->each[i], h->path, h->gguf.tensors[i].name);
        print_line(&h->whole, h->path, NULL);
        return QUERN_OK;
    }
    json_t *tensors = h->each ? json_array() : json_null();
    for (size_t i = 0; i < n; i++)
        list_add(&tensors, json_pack("{so ss}", "name", json_text(h->gguf.tensors[i].name),
                                     "sha256", h->each[i].digits));
    return print_json(json_pack("{so ss so}", "file", json_text(h->path), "sha256", h->whole.digits,
                                "tensors", tensors),
                      err);
}

int hash_files(const char *const *paths, bool per_tensor) {
    int status = EXIT_OK;
    for (; *paths && flush_output(); paths++) {
        Hashes h = {.path = *paths};
        QuernError err;
        if (compute(&h, per_tensor, &err) || print_hashes(&h, &err)) status = report_error(&err);
        release(&h);
    }
    return status;
}

/* Checking */

/* Whether a line's name is for this file, and if so the tensor that it names; NULL data for the
 * whole. `by_path` asks for the same path, rather than the same name in any folder. */
static bool names_file(Text name, const char *path, bool by_path, Text *tensor) {
    const Text file = text_of(by_path ? path : file_name_of(path));
    for (size_t at = 0; at < (by_path ? 1 : name.size); at++) {
        const Text tail = {name.data + at, name.size - at};
        if ((at && name.data[at - 1] != '/') || !text_starts(tail, file)) continue;
        *tensor = (Text){0};
        if (tail.size == file.size) return true;
        *tensor = (Text){tail.data + file.size + 1, tail.size - file.size - 1};
        if (tail.data[file.size] == ':') return true;
    }
    return false;
}

/* Steps to the next line for this file, in a manifest that is known to parse. */
static bool next_line(Text *rest, const char *path, bool by_path, Hash *hash, Text *tensor) {
    ManifestLine line;
    while (!qn_manifest_next(rest, &(size_t){0}, &line, NULL) && line.name.data) {
        *hash = line.hash;
        if (names_file(line.name, path, by_path, tensor)) return true;
    }
    return false;
}

typedef struct Listing {
    bool by_path, has_whole, has_tensors;
} Listing;

static Listing find_listing(Text manifest, const char *path, bool by_path) {
    Listing listing = {.by_path = by_path};
    Hash hash;
    for (Text tensor; next_line(&manifest, path, by_path, &hash, &tensor);) {
        listing.has_whole |= !tensor.data;
        listing.has_tensors |= tensor.data != NULL;
    }
    return listing;
}

/* A tensor's line says more than the whole's, so the first of those that fails is the message. */
static QuernStatus compare(const Hashes *h, Text manifest, Listing listing, bool *listed,
                           QuernError *err) {
    bool same = true;
    Hash hash;
    for (Text tensor; next_line(&manifest, h->path, listing.by_path, &hash, &tensor);) {
        if (!tensor.data) {
            same &= !strcmp(hash.digits, h->whole.digits);
            continue;
        }
        char name[GGUF_MAX_NAME + 2];
        snprintf(name, sizeof(name), "%.*s", (int)MIN(tensor.size, sizeof(name)), tensor.data);
        const GgufTensor *t = qn_gguf_tensor(&h->gguf, name);
        if (!t) return FAIL(err, QUERN_ERR_FORMAT, "%s: lacks tensor '%s'", h->path, name);
        if (strcmp(hash.digits, h->each[t - h->gguf.tensors].digits) != 0)
            return FAIL(err, QUERN_ERR_FORMAT, "%s: tensor '%s' differs from the manifest", h->path,
                        name);
        listed[t - h->gguf.tensors] = true;
    }
    if (!same)
        return FAIL(err, QUERN_ERR_FORMAT, "%s: its tensors differ from the manifest", h->path);
    for (size_t i = 0; !listing.has_whole && i < h->gguf.n_tensors; i++)
        if (!listed[i])
            return FAIL(err, QUERN_ERR_FORMAT, "%s: tensor '%s' is not in the manifest", h->path,
                        h->gguf.tensors[i].name);
    return QUERN_OK;
}

static QuernStatus check_file(Hashes *h, Text manifest, QuernError *err) {
    Listing listing = find_listing(manifest, h->path, true);
    if (!listing.has_whole && !listing.has_tensors)
        listing = find_listing(manifest, h->path, false);
    if (!listing.has_whole && !listing.has_tensors)
        return FAIL(err, QUERN_ERR_FORMAT, "%s: the manifest has no sha256 for a file of this name",
                    h->path);
    TRY(compute(h, listing.has_tensors, err));
    bool *listed = calloc(h->gguf.n_tensors + 1, sizeof(bool));
    const QuernStatus status =
        listed ? compare(h, manifest, listing, listed, err) : FAIL_MEMORY(err);
    free(listed);
    return status;
}

static QuernStatus read_manifest(char **text, size_t *size, const char *path, QuernError *err) {
    TextInput input;
    TRY(input_open(&input, path, err));
    const char *name = input.name;
    const QuernStatus status = input_read_settings(&input, MAX_MANIFEST_BYTES, text, size, err);
    input_close(&input);
    TRY(status);
    Text rest = {*text, *size};
    for (size_t number = 0; rest.size;) {
        if (!qn_manifest_next(&rest, &number, &(ManifestLine){0}, err)) continue;
        qn_error_prefix(err, name);
        return QUERN_ERR_FORMAT;
    }
    return QUERN_OK;
}

int check_hashes(const char *const *paths, const char *manifest) {
    char *text = NULL;
    size_t size = 0;
    QuernError err;
    const bool is_read = !read_manifest(&text, &size, manifest, &err);
    int status = is_read ? EXIT_OK : report_error(&err);
    for (; is_read && *paths; paths++) {
        Hashes h = {.path = *paths};
        const int own = report_verdict(*paths, check_file(&h, (Text){text, size}, &err), &err);
        if (own && status != EXIT_FAILED) status = own;
        release(&h);
    }
    free(text);
    return status;
}
