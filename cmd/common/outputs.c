#include "common/outputs.h"

#include <libgen.h>
#include <stdlib.h>

#include "common/flags.h"
#include "format/safetensors.h"
#include "model/source/peft.h"

bool names_stream(const char *path) {
    struct stat info;
    return qn_is_stdout(path) ||
           (!stat(path, &info) && !S_ISREG(info.st_mode) && !S_ISDIR(info.st_mode));
}

QuernStatus check_output(const char *path, QuernError *err) {
    if (names_stream(path)) return QUERN_OK;
    OutputFile *file;
    const QuernStatus status = qn_output_open(&file, path, NULL, 0, err);
    qn_output_close(file);
    return status;
}

bool same_place(const char *a, const char *b) {
    FileId x, y;
    if (!qn_file_id(&x, a) || !qn_file_id(&y, b)) {
        /* a, b, a, b: basename() and dirname() may change their argument */
        char copies[4][PATH_MAX];
        for (int i = 0; i < 4; i++)
            if (qn_path(copies[i], NULL, "%s", i % 2 ? b : a)) return false;
        if (strcmp(basename(copies[0]), basename(copies[1])) != 0) return false;
        if (!qn_file_id(&x, dirname(copies[2])) || !qn_file_id(&y, dirname(copies[3])))
            return false;
    }
    return same_file(x, y);
}

bool is_one_of(const char *path, const char *const *words) {
    while (*words && strcasecmp(path, *words) != 0) words++;
    return *words;
}

static void add_file(Buffer *ids, const char *path) {
    FileId id;
    if (qn_file_id(&id, path)) buffer_add(ids, &id, sizeof(id));
}

/* A source that is opened for its weights does not list the checkpoint's tokenizer. */
static bool add_small_file(void *ids, const char *path, const char *name) {
    if (qn_is_checkpoint_file(name)) add_file(ids, path);
    return true;
}

static bool add_peft_file(void *ids, const char *path, const char *name) {
    if (!strcmp(name, PEFT_CONFIG_NAME) || !strcmp(name, PEFT_WEIGHTS_NAME)) add_file(ids, path);
    return true;
}

void add_model_files(Buffer *ids, const Source *source) {
    size_t count;
    const FileId *files = qn_source_files(source, &count);
    buffer_add(ids, files, count * sizeof(*files));
    if (!qn_visit_files(qn_source_name(source), 1, add_small_file, ids)) ids->failed = true;
    const QuernAdapter *adapters = flag_adapters(&count);
    for (size_t i = 0; i < count; i++) {
        add_file(ids, adapters[i].path);
        if (!qn_visit_files(adapters[i].path, 0, add_peft_file, ids)) ids->failed = true;
    }
}

QuernStatus open_model_output(OutputFile **file, const char *path, const Source *source,
                              const FileId *others, size_t n_others, QuernError *err) {
    Buffer ids = {0};
    buffer_add(&ids, others, n_others * sizeof(*others));
    add_model_files(&ids, source);
    const QuernStatus status = ids.failed ? FAIL_MEMORY(err)
                                          : qn_output_open(file, path, (const FileId *)ids.data,
                                                           BUFFER_COUNT(ids, FileId), err);
    free(ids.data);
    return status;
}
