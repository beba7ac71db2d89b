#include "train/adapter_file.h"

QuernStatus qn_adapter_file_keys(Gguf *file, const Source *model, QuernError *err) {
    const GgufKey *family = qn_gguf_key(qn_source_gguf(model), "general.architecture");
    if (!family)
        return FAIL(err, QUERN_ERR_FORMAT, "%s: general.architecture: the key is missing",
                    qn_source_name(model));
    TRY(qn_gguf_set(file, *family, err));
    TRY(qn_gguf_set_string(file, "general.type", "adapter", err));
    return qn_gguf_set_string(file, "adapter.type", "lora", err);
}

QuernStatus qn_adapter_file_tensors(Gguf *file, const Parameters *parameters, QuernError *err) {
    TRY(qn_gguf_set_f32(file, "adapter.lora.alpha", parameters->alpha, err));
    for (int i = 0; i < parameters->n; i++) {
        const Parameter *p = &parameters->each[i];
        TRY(qn_gguf_add_tensor(file, p->name, qn_type(TYPE_F32), p->n_dims, p->dims, err));
    }
    return QUERN_OK;
}

QuernStatus qn_adapter_file_write(const Gguf *file, const Parameters *parameters,
                                  const float *values, const char *path,
                                  const GgufWriteParams *params, QuernError *err) {
    GgufWriter *writer = NULL;
    QuernStatus status = qn_gguf_writer_open(&writer, file, path, params, err);
    for (int i = 0; i < parameters->n && !status; i++) {
        const Parameter *p = &parameters->each[i];
        status = qn_gguf_writer_append(writer, values + p->first, p->count * sizeof(float), err);
    }
    if (!status) status = qn_gguf_writer_commit(writer, err);
    qn_gguf_writer_close(writer);
    return status;
}
