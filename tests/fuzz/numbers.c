/* Files of weights and other numbers. */
#include <stdlib.h>
#include <string.h>
#include <zlib.h>

#include "common/card.h"
#include "format/gguf_hash.h"
#include "format/gguf_value.h"
#include "format/imatrix.h"
#include "format/npz.h"
#include "format/safetensors.h"
#include "fuzz.h"
#include "model/source/maker.h"
#include "model/source/peft.h"
#include "run/context.h"
#include "study/logits_file.h"
#include "study/task_file.h"
#include "vision/vision.h"

enum { WEIGHT_BYTES = 1 << 20, TOWER_BYTES = 3 << 19 };

static QuernError err;

static void step(const char *path, const char *adapter) {
    QuernModel *model = NULL;
    QuernContext *ctx = NULL;
    const QuernContextParams params = {.length = 8, .pass_rows = 8, .threads = 1};
    const QuernModelParams loading = {
        .threads = 1, .adapters = &(QuernAdapter){adapter, 1}, .n_adapters = adapter != NULL};
    if (OK(quern_model_open(&model, path, &loading, &err)) &&
        OK(quern_context_new(&ctx, model, &params, &err))) {
        const int32_t n = quern_model_vocab_size(model), tokens[] = {0, n - 1};
        const QuernBatch batch = {.n_rows = 2, .tokens = tokens};
        if (OK(quern_eval(ctx, &batch, &err)))
            touch(quern_logits(ctx, -1), n * sizeof(float));
        else /* as an encoder runs */
            OK(qn_eval(ctx, &(Batch){.n_rows = 2, .tokens = tokens}, &err));
    }
    quern_context_free(ctx);
    quern_model_close(model);
}

void fuzz_model(Text input) {
    put_file("model.gguf", input, WEIGHT_BYTES);
    step("model.gguf", NULL);
}

/* For the model that scripts/fuzz leaves above the working folder. */
void fuzz_adapter(Text input) {
    put_file("adapter.gguf", input, WEIGHT_BYTES);
    step("../model.gguf", "adapter.gguf");
}

/* The same, as a PEFT folder: its settings, a zero, and the weights' header. */
void fuzz_peft(Text input) {
    put_file(PEFT_CONFIG_NAME, take_part(&input), 0);
    put_file(PEFT_WEIGHTS_NAME, input, WEIGHT_BYTES);
    step("../model.gguf", ".");
}

/* A README.md, a zero, and perhaps a --metadata file. */
void fuzz_card(Text input) {
    put_file("README.md", take_part(&input), 0);
    put_file("metadata.json", input, 0);
    const CardParams params = {.metadata = input.size ? "metadata.json" : NULL};
    Source *source;
    Gguf keys = {0};
    if (qn_source_new(&source, ".", &err)) abort();
    OK(add_card_keys(&keys, source, &params, NULL, &err));
    qn_gguf_close(&keys);
    qn_source_close(source);
}

/* The configuration, a zero, and the weights' header. */
void fuzz_checkpoint(Text input) {
    put_file("config.json", take_part(&input), 0);
    put_file(SAFE_SINGLE_NAME, input, WEIGHT_BYTES);
    Safetensors set;
    if (!OK(qn_safetensors_open(&set, ".", &err))) return;
    for (size_t i = 0; i < set.n_tensors; i++) touch(set.tensors[i].data, set.tensors[i].size);
    qn_safetensors_close(&set);
    step(".", NULL);
}

static void encode_tile(const char *path) {
    enum { MAX_BYTES = 16 << 20 }; /* more would only slow the search down */
    const VisionParams params = {.model.threads = 1, .max_rows = 4};
    Source *source;
    VisionInfo info;
    Vision *vision;
    if (!OK(qn_source_open(&source, path, SOURCE_VISION, &err))) return;
    if (!OK(qn_vision_describe(&info, source, &params, &err)) || info.bytes > MAX_BYTES) {
        qn_source_close(source);
        return;
    }
    if (!OK(qn_vision_open(&vision, source, &params, NULL, &err))) return;
    const int side = tiles_vary(info.tiling.rule) ? info.tiling.unit : info.tiling.side;
    const Image tile = {{side, side}, calloc((size_t)side * side, 3)};
    const ImageSize grid = tile_grid(&info.tiling, tile.size);
    float *rows =
        calloc((size_t)grid.width * grid.height, qn_vision_info(vision)->row_width * sizeof(float));
    if (tile.rgb && rows) OK(qn_vision_encode(vision, &tile, rows, &err));
    free(tile.rgb);
    free(rows);
    qn_vision_close(vision);
}

/* A vision file's header. Or the configuration, the image processor's, the whole processor's and
 * the weights' header, with zeros between them. */
void fuzz_tower(Text input) {
    if (text_starts(input, TEXT("GGUF"))) {
        put_file("mmproj.gguf", input, TOWER_BYTES);
        encode_tile("mmproj.gguf");
        return;
    }
    put_file("config.json", take_part(&input), 0);
    put_file("preprocessor_config.json", take_part(&input), 0);
    put_file("processor_config.json", take_part(&input), 0);
    put_file(SAFE_SINGLE_NAME, input, TOWER_BYTES);
    encode_tile(".");
}

void fuzz_npz(Text input) {
    const uint8_t *bytes = (const uint8_t *)input.data;
    void *inflated = NULL;
    NpyArray array = {0};
    const bool found =
        qn_is_npz(bytes, input.size)
            ? OK(qn_npz_find(&array, &inflated, bytes, input.size, "logits", "input", &err))
            : OK(qn_npy_parse(&array, bytes, input.size, "input", &err));
    if (found && array.data) touch(array.data, array.count * array.type->block_bytes);
    free(inflated);
}

void fuzz_imatrix(Text input) {
    put_file("imatrix", input, 0);
    Imatrix imatrix = {0};
    for (int i = 0; i < 2 && OK(qn_imatrix_merge(&imatrix, "imatrix", &err)); i++)
        OK(qn_imatrix_write(&imatrix, "/dev/null", i ? IMATRIX_DAT : IMATRIX_GGUF, NULL, 0, &err));
    qn_imatrix_free(&imatrix);
}

void fuzz_tasks(Text input) {
    for (TaskKind kind = TASKS_HELLASWAG; input.size && kind <= TASKS_MULTIPLE_CHOICE; kind++) {
        char *data = malloc(input.size);
        if (!data) abort();
        memcpy(data, input.data, input.size);
        TaskSet set;
        const bool parsed = OK(qn_tasks_parse(&set, kind, data, input.size, &err)) &&
                            OK(qn_tasks_draw(&set, input.size % 4, &err));
        for (size_t i = 0; parsed && i < task_count(&set); i++) {
            const Task *task = task_at(&set, i);
            const Answer *answers = answers_of(&set, task);
            touch(task->before.data, task->before.size);
            touch(task->after.data, task->after.size);
            for (int32_t k = 0; k < task->n_answers; k++)
                touch(answers[k].text.data, answers[k].text.size);
        }
        qn_tasks_free(&set);
        free(data);
    }
}

/* Values parted by zeros, each set over the one before. */
void fuzz_key_value(Text input) {
    Gguf gguf = {0};
    for (int i = 0; i < 4 && input.size; i++) {
        Text value = take_part(&input);
        const ValueType type = qn_take_value_type(&value);
        if (!OK(qn_gguf_set_text(&gguf, "key", type, value, &err))) continue;
        touch(gguf.keys->data, gguf.keys->count * qn_gguf_types[gguf.keys->type].size);
    }
    qn_gguf_close(&gguf);
}

void fuzz_manifest(Text input) {
    ManifestLine line;
    for (size_t number = 0; input.size && OK(qn_manifest_next(&input, &number, &line, &err));)
        touch(line.name.data, line.name.size);
}

enum { FEW_TOKENS = 9 };

/* No search would find a deflated record's checksum, so the input is deflated here. */
static void unpack_record(LogitsFormat format, Text plain) {
    static RecordCodec *codecs[2];
    if (!codecs[format] && qn_codec_new(&codecs[format], format, FEW_TOKENS, 1, &err)) abort();
    const size_t limit = qn_record_limit(format, FEW_TOKENS);
    uint8_t *record = calloc(limit, 1);
    uLongf size = limit;
    BaseRow row;
    if (!record) abort();
    if (format == LOGITS_LLAMA)
        memcpy(record, plain.data, MIN(plain.size, limit));
    else if (compress(record, &size, (const Bytef *)plain.data, plain.size) != Z_OK)
        size = 0;
    if (qn_record_unpack(codecs[format], 0, record, size, FEW_TOKENS - 1, &row))
        touch(&row.softmax.logits[row.softmax.top], sizeof(float));
    free(record);
}

static void read_records(LogitsReader *reader) {
    uint8_t *record = malloc(qn_record_limit(reader->format, reader->vocab_size));
    size_t size, left = count_scored(&reader->chunks);
    while (record && left-- && OK(qn_logits_read(reader, record, &size, &err))) touch(record, size);
    free(record);
}

/* As a whole file, and as one record of each format. */
void fuzz_logits(Text input) {
    put_file("logits", input, 0);
    LogitsReader reader = {0};
    if (OK(qn_logits_open(&reader, "logits", &err))) read_records(&reader);
    qn_logits_close(&reader);
    input.size = MIN(input.size, qn_record_limit(LOGITS_QUERN, FEW_TOKENS));
    unpack_record(LOGITS_QUERN, input);
    unpack_record(LOGITS_LLAMA, input);
}
