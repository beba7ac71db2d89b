/* Splitting and merging are one job: the same keys and tensors, in other files. */
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/output.h"
#include "cli/json_out.h"
#include "commands.h"
#include "common/outputs.h"

enum { COPY_BYTES = 16 << 20 };

/* Fills `counts` with each shard's tensors, and returns the number of shards. */
static size_t plan_shards(size_t *counts, const Gguf *gguf, const SplitLimits *limits) {
    size_t n_shards = 0, first = 0;
    if (limits->bare_first) counts[n_shards++] = 0;
    while (first < gguf->n_tensors || !n_shards) {
        size_t low = 0, high = MIN(gguf->n_tensors - first, limits->tensors);
        while (low < high) { /* the most tensors that fit: doubling, then bisecting */
            const size_t count = MIN(high - (high - low) / 2, 2 * low + 1);
            if (qn_gguf_shard_size(gguf, n_shards, first, count) <= limits->bytes)
                low = count;
            else
                high = count - 1;
        }
        if (!low && n_shards) low = 1;
        const size_t size = qn_gguf_shard_size(gguf, n_shards, first, low);
        if (size > limits->bytes)
            report_warning("shard %zu: has %zu bytes, since %s cannot be divided", n_shards + 1,
                           size, low ? gguf->tensors[first].name : "the keys");
        counts[n_shards++] = low;
        first += low;
    }
    return n_shards;
}

static QuernStatus copy_tensors(GgufWriter *writer, const Gguf *gguf, size_t count,
                                const char *label, QuernError *err) {
    size_t done = 0, total = 0;
    for (size_t i = 0; i < count; i++) total += gguf->tensors[i].size;
    for (size_t i = 0; i < count; i++) {
        const GgufTensor *t = &gguf->tensors[i];
        for (size_t at = 0; at < t->size; at += COPY_BYTES) {
            const size_t size = MIN(t->size - at, COPY_BYTES);
            TRY(qn_gguf_writer_append(writer, t->data + at, size, err));
            qn_file_release(t->data + at, size);
            done += size;
            progress_show(label, (double)done, (double)total);
        }
    }
    return qn_gguf_writer_commit(writer, err);
}

QuernStatus write_files(const Gguf *gguf, const char *output, GgufWriteParams params, bool dry_run,
                        QuernError *err) {
    /* Opening sends the header, which a pipe or a device would not give back. */
    if (dry_run && !params.n_shards && names_stream(output)) return QUERN_OK;
    const size_t count = params.first_shard_only ? params.shard_tensors[0] : gguf->n_tensors;
    GgufWriter *writer;
    QuernStatus status = qn_gguf_writer_open(&writer, gguf, output, &params, err);
    if (!status && !dry_run) status = copy_tensors(writer, gguf, count, output, err);
    qn_gguf_writer_close(writer);
    progress_clear();
    return status;
}

/* Prints each name, or adds it to `files` if that is not NULL. */
static QuernStatus list_files(json_t *files, const Gguf *gguf, const char *output,
                              GgufWriteParams params, QuernError *err) {
    for (size_t i = 0; i < MAX(params.n_shards, 1); i++) {
        char path[PATH_MAX];
        TRY(params.n_shards ? qn_gguf_shard_path(path, output, i, params.n_shards, err)
                            : qn_path(path, err, "%s", output));
        const json_int_t count = params.n_shards ? params.shard_tensors[i] : gguf->n_tensors;
        if (!files)
            print_path(path);
        else if (json_array_append_new(
                     files, json_pack("{s:o, s:I}", "path", json_text(path), "n_tensors", count)))
            return FAIL_MEMORY(err);
    }
    return QUERN_OK;
}

QuernStatus report_files(const Gguf *gguf, const char *output, GgufWriteParams params,
                         QuernError *err) {
    if (!params.n_shards && qn_is_stdout(output)) return QUERN_OK;
    if (!cli.json) return list_files(NULL, gguf, output, params, err);
    json_t *result = json_pack("{s:[]}", "files");
    if (!result) return FAIL_MEMORY(err);
    const QuernStatus status =
        list_files(json_object_get(result, "files"), gguf, output, params, err);
    if (!status) return print_json(result, err);
    json_decref(result);
    return status;
}

static QuernStatus delete_shards(const Gguf *gguf, const char *input, QuernError *err) {
    if (gguf->n_files == 1) {
        report_warning("--delete-splits: %s is not split, so it stays", input);
        return QUERN_OK;
    }
    for (size_t i = 0; i < gguf->n_files; i++) {
        char path[PATH_MAX];
        TRY(qn_gguf_shard_path(path, input, i, gguf->n_files, err));
        if (unlink(path)) return FAIL_ERRNO(err, "deleting %s", path);
    }
    return QUERN_OK;
}

int rewrite_file(const char *input, const char *output, RewriteParams params) {
    Gguf gguf;
    QuernError err;
    if (qn_gguf_open(&gguf, input, &err)) return report_error(&err);
    size_t *counts = calloc(gguf.n_tensors + 1, sizeof(*counts));
    FileId *inputs = calloc(gguf.n_files, sizeof(*inputs));
    QuernStatus status = counts && inputs ? QUERN_OK : FAIL_MEMORY(&err);
    GgufWriteParams write = {.inputs = inputs, .n_inputs = gguf.n_files, .shard_tensors = counts};
    for (size_t i = 0; !status && i < gguf.n_files; i++) inputs[i] = gguf.files[i].id;
    if (!status && params.limits) write.n_shards = plan_shards(counts, &gguf, params.limits);
    if (!status) status = write_files(&gguf, output, write, params.dry_run, &err);
    if (!status && params.deletes_shards && !params.dry_run)
        status = delete_shards(&gguf, input, &err);
    if (!status) status = report_files(&gguf, output, write, &err);
    free(inputs);
    free(counts);
    qn_gguf_close(&gguf);
    return status ? report_error(&err) : EXIT_OK;
}
