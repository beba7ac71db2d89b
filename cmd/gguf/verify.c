/* quern-gguf verify: whether a file is whole, and its weights finite. */
#include <math.h>
#include <string.h>

#include "cli/json_out.h"
#include "commands.h"

enum { CHUNK_VALUES = 16 * MAX_BLOCK_VALUES, RELEASE_VALUES = 1 << 22, LONG_ZERO_RUN = 1 << 20 };

static QuernStatus check_values(const GgufTensor *t, size_t first, size_t end, const char *path,
                                QuernError *err) {
    for (size_t at = first; at < end; at += CHUNK_VALUES) {
        float values[CHUNK_VALUES];
        const size_t count = MIN(end - at, CHUNK_VALUES);
        qn_decode(t->type, values, t->data + type_bytes(t->type, at), count);
        int finite = 1;
        for (size_t i = 0; i < count; i++) finite &= isfinite(values[i]) != 0;
        if (finite) continue;
        size_t i = 0;
        while (isfinite(values[i])) i++;
        return FAIL(err, QUERN_ERR_FORMAT, "%s: tensor '%s' holds %s in row %zu", path, t->name,
                    isnan(values[i]) ? "NaN" : "an infinity", (at + i) / (size_t)t->dims[0]);
    }
    return QUERN_OK;
}

static QuernStatus check_finite(const Gguf *gguf, const char *path, QuernError *err) {
    size_t done = 0, total = 0;
    for (size_t i = 0; i < gguf->n_tensors; i++) total += gguf->tensors[i].size;
    for (size_t i = 0; i < gguf->n_tensors; i++) {
        const GgufTensor *t = &gguf->tensors[i];
        const size_t n_values = t->dims[0] * tensor_rows(t);
        for (size_t at = 0; at < n_values; at += RELEASE_VALUES) {
            const size_t end = MIN(at + RELEASE_VALUES, n_values);
            const size_t size = type_bytes(t->type, end - at);
            TRY(check_values(t, at, end, path, err));
            qn_file_release(t->data + type_bytes(t->type, at), size);
            done += size;
            progress_show(path, (double)done, (double)total);
        }
    }
    return QUERN_OK;
}

/* A download that was given its size first and then stopped has a sound header, and ends in zeros.
 * So does an embedding with padding rows, which is why part of a tensor gets only a warning. */
static QuernStatus check_tails(const Gguf *gguf, const char *path, QuernError *err) {
    size_t end = 0;
    for (size_t shard = 0; shard < gguf->n_files; shard++) {
        if (!gguf->shard_tensors[shard]) continue;
        end += gguf->shard_tensors[shard];
        const GgufTensor *last = &gguf->tensors[end - 1];
        const uint8_t *stop = last->data + last->size, *start = stop;
        while (!start[-1]) start--; /* the magic ends this at the latest */
        const size_t run = stop - start;
        if (run < LONG_ZERO_RUN) continue;
        if (run >= last->size)
            return FAIL(err, QUERN_ERR_FORMAT,
                        "%s: incomplete: the %zu bytes up to the end of tensor '%s' are all zeros",
                        path, run, last->name);
        report_warning("%s: may be incomplete: tensor '%s' ends in %zu bytes of zeros", path,
                       last->name, run);
    }
    return QUERN_OK;
}

int report_verdict(const char *path, QuernStatus status, QuernError *err) {
    if (status) report_error(err);
    if (cli.json) {
        json_t *line = json_pack("{s:o, s:b, s:o}", "file", json_text(path), "ok", !status, "error",
                                 status ? json_text(err->message) : json_null());
        if (print_json(line, err)) return report_error(err);
    } else if (cli.verbosity >= 0) {
        print_escaped(stdout, path, strlen(path));
        puts(status ? ": FAILED" : ": OK");
    }
    flush_output();
    if (!status) return EXIT_OK;
    return status == QUERN_ERR_FORMAT ? EXIT_CHECK : EXIT_FAILED;
}

int verify_file(const char *path) {
    Gguf gguf;
    QuernError err;
    QuernStatus status = qn_gguf_open(&gguf, path, &err);
    if (!status) status = check_tails(&gguf, path, &err);
    if (!status) status = check_finite(&gguf, path, &err);
    qn_gguf_close(&gguf);
    progress_clear();
    return report_verdict(path, status, &err);
}
