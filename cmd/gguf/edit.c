/* quern-gguf set and remove: the file is written again, with other keys. */
#include <fcntl.h>
#include <fnmatch.h>
#include <stdlib.h>
#include <sys/file.h>
#include <unistd.h>

#include "base/buffer.h"
#include "commands.h"
#include "common/input.h"
#include "format/gguf_value.h"
#include "format/json.h"
#include "model/source/maker.h"
#include "tokenizer/edits.h"

typedef struct Editor {
    const char *path;
    const EditParams *params;
    Source *before, *after;
    char first_file[PATH_MAX]; /* which has the keys */
    int lock;
    Buffer inputs; /* FileIds that the output may not replace */
} Editor;

static QuernStatus read_value(Editor *e, const char *path, char **text, size_t *size,
                              QuernError *err) {
    TextInput input;
    TRY(input_open(&input, path, err));
    buffer_add(&e->inputs, &input.id, sizeof(input.id));
    const QuernStatus status = input_read_settings(&input, JSON_MAX_BYTES, text, size, err);
    input_close(&input);
    return status;
}

/* `value` is [TYPE:]TEXT or [TYPE:]@FILE. */
static QuernStatus set_key(Editor *e, const char *name, Text value, QuernError *err) {
    const ValueType type = qn_take_value_type(&value);
    if (text_starts(value, TEXT("@@")))
        value = text_of(value.data + 1);
    else if (text_starts(value, TEXT("@"))) {
        char *text = NULL;
        size_t size;
        QuernStatus status = read_value(e, value.data + 1, &text, &size, err);
        if (status && err->status == QUERN_ERR_IO)
            qn_error_hint(err,
                          "@FILE is a file's contents; write @@ for a value that starts with @");
        if (!status)
            status = qn_gguf_set_text(&e->after->gguf, name, type, (Text){text, size}, err);
        free(text);
        return status;
    }
    return qn_gguf_set_text(&e->after->gguf, name, type, value, err);
}

static QuernStatus apply_word(Editor *e, const char *word, QuernError *err) {
    if (e->params->removes) {
        if (!qn_gguf_key(&e->before->gguf, word))
            return FAIL(err, QUERN_ERR_FORMAT, "%s: has no key '%s'", e->path, word);
        qn_gguf_remove(&e->after->gguf, word);
        return QUERN_OK;
    }
    const size_t size = strcspn(word, "=");
    char *name = strndup(word, size);
    const QuernStatus status =
        name ? set_key(e, name, text_of(word + size + 1), err) : FAIL_MEMORY(err);
    free(name);
    return status;
}

int check_edits(const char *const *words, bool removes) {
    bool reads_stdin = false;
    for (const char *const *word = words; *word; word++) {
        const int size = (int)(removes ? strlen(*word) : strcspn(*word, "="));
        if (!removes && (!size || !(*word)[size] || strcspn(*word, " \t\n") < (size_t)size))
            return report_usage("set: '%.200s' is not KEY=VALUE", *word);
        if (!strncmp(*word, "split.", 6))
            return report_usage("%.*s: follows from how the file is split", size, *word);
        if (removes) continue;
        for (const char *const *earlier = words; earlier < word; earlier++)
            if (!strncmp(*earlier, *word, size + 1))
                return report_usage("%.*s: is set twice", size, *word);
        Text value = text_of(*word + size + 1);
        (void)qn_take_value_type(&value);
        if (!text_equal(value, TEXT("@-"))) continue;
        if (reads_stdin) return report_usage("set: only one value can come from standard input");
        reads_stdin = true;
    }
    return EXIT_OK;
}

/* Two edits at once would each start from the old file, and one would be lost. So each locks it,
 * and starts again if it was replaced meanwhile. A file system without locks goes without. */
static QuernStatus open_locked(Editor *e, QuernError *err) {
    for (;;) {
        TRY(qn_source_open(&e->before, e->path, SOURCE_AS_STORED, err));
        const Gguf *gguf = &e->before->gguf;
        TRY(gguf->n_files > 1 ? qn_gguf_shard_path(e->first_file, e->path, 0, gguf->n_files, err)
                              : qn_path(e->first_file, err, "%s", e->path));
        if (e->params->output || e->params->dry_run) return QUERN_OK;
        e->lock = open(e->first_file, O_RDONLY | O_CLOEXEC);
        if (e->lock < 0) return FAIL_ERRNO(err, "%s", e->first_file);
        (void)flock(e->lock, LOCK_EX);
        FileId id;
        if (qn_file_id(&id, e->first_file) && same_file(id, gguf->files[0].id)) return QUERN_OK;
        close(e->lock);
        e->lock = -1;
        qn_source_close(e->before);
        e->before = NULL;
    }
}

/* A file in the hub's cache or Ollama's store is named after its hash, and is trusted to have it.
 */
static QuernStatus check_replaceable(const Editor *e, QuernError *err) {
    char real[PATH_MAX];
    if (!realpath(e->first_file, real)) return FAIL_ERRNO(err, "%s", e->first_file);
    const bool in_ollama = !fnmatch("*/blobs/sha256-*", real, 0);
    if (!in_ollama && fnmatch("*/models--*/blobs/*", real, 0) &&
        fnmatch("*/models--*/snapshots/*", real, 0))
        return QUERN_OK;
    qn_error_set(err, QUERN_ERR_ARGUMENT, "%s: lies in %s, whose files must not change", e->path,
                 in_ollama ? "Ollama's store" : "the hub's cache");
    qn_error_hint(err, "-o OUT writes the edited model elsewhere");
    return QUERN_ERR_ARGUMENT;
}

static QuernStatus write_edited(Editor *e, QuernError *err) {
    const Gguf *old = &e->before->gguf, *new = &e->after->gguf;
    const char *output = e->params->output;
    size_t old_alignment, alignment;
    TRY(qn_gguf_alignment(old, &old_alignment, err));
    TRY(qn_gguf_alignment(new, &alignment, err));
    for (size_t i = 0; output && i < new->n_files; i++)
        buffer_add(&e->inputs, &new->files[i].id, sizeof(FileId));
    if (e->inputs.failed) return FAIL_MEMORY(err);
    const GgufWriteParams params = {
        .inputs = (const FileId *)e->inputs.data,
        .n_inputs = BUFFER_COUNT(e->inputs, FileId),
        .shard_tensors = new->shard_tensors,
        .n_shards = new->n_files > 1 ? new->n_files : 0,
        .first_shard_only = !output &&alignment == old_alignment,
    };
    struct stat info;
    const bool has_links = !output && !stat(e->first_file, &info) && info.st_nlink > 1;
    TRY(write_files(new, output ? output : e->path, params, e->params->dry_run, err));
    if (has_links) report_warning("%s: its other hard links keep the old keys", e->first_file);
    return output || cli.json ? report_files(new, output ? output : e->path, params, err)
                              : QUERN_OK;
}

static QuernStatus edit(Editor *e, const char *const *words, QuernError *err) {
    struct stat info;
    if (!stat(e->path, &info) && S_ISDIR(info.st_mode))
        return FAIL(err, QUERN_ERR_IO, "%s: is a folder, not a GGUF file", e->path);
    TRY(open_locked(e, err));
    if (!e->params->output) TRY(check_replaceable(e, err));
    TRY(qn_source_open(&e->after, e->path, SOURCE_AS_STORED, err));
    for (const char *const *word = words; *word; word++) TRY(apply_word(e, *word, err));
    if (qn_gguf_alignment(&e->after->gguf, &(size_t){0}, err))
        return err->status = QUERN_ERR_ARGUMENT;
    const char *replaced = qn_honour_tokenizer_edits(&e->after->gguf, &e->before->gguf);
    if (!e->params->force) TRY(check_still_loads(e->before, e->after, err));
    if (replaced)
        report_warning("%s: for it to count, tokenizer.quern.version is removed, and quern reads "
                       "only the standard keys",
                       replaced);
    return write_edited(e, err);
}

int edit_file(const char *path, const char *const *words, const EditParams *params) {
    Editor e = {.path = path, .params = params, .lock = -1};
    QuernError err;
    const QuernStatus status = edit(&e, words, &err);
    if (e.lock >= 0) close(e.lock);
    qn_source_close(e.before);
    qn_source_close(e.after);
    free(e.inputs.data);
    if (!status) return EXIT_OK;
    return status == QUERN_ERR_ARGUMENT ? report_usage_error(&err) : report_error(&err);
}
