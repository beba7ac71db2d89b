#include "engine.h"

#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "base/math.h"
#include "base/os.h"
#include "common/flags.h"
#include "describe.h"
#include "graph/cache_types.h"
#include "model/head.h"
#include "run/context.h"
#include "run/model.h"
#include "settings.h"

static QuernModelParams model_params(const Row *row, const char *device) {
    const int layers = row_int(row, "n_gpu_layers");
    QuernModelParams params = {
        .device = device,
        .isa = row_text(row, "isa"),
        .threads = row_int(row, "n_threads"),
        .gpu_layers = layers < 0 ? INT32_MAX : layers,
        .cpus = row_cpus(row),
    };
    params.adapters = flag_adapters(&params.n_adapters);
    return params;
}

/* With the threads that prompts have. */
static QuernModelParams batch_params(const Row *row, const char *device) {
    QuernModelParams params = model_params(row, device);
    params.cpus = row_batch_cpus(row);
    if (row_int(row, "n_threads_batch")) params.threads = row_int(row, "n_threads_batch");
    return params;
}

/* An instruction set, or no layers to offload, rules out a GPU that was not named. */
static QuernStatus choose_device(DeviceInfo *device, const Row *row, QuernError *err) {
    DeviceInfo named;
    const char *name = device_named(&named, row_text(row, "devices"));
    const int layers = row_int(row, "n_gpu_layers");
    if (!name)
        name = row_text(row, "devices");
    else if (!layers || (row_text(row, "isa") && !strcmp(name, "auto")))
        name = "cpu";
    QuernModelParams params = {.device = name, .gpu_layers = MAX(layers, 0)};
    return settle_device(&params, device, err);
}

static bool is_cpu(const DeviceInfo *device) {
    return !strcmp(device->name, "cpu");
}

int rows_per_pass(const Row *row) {
    return MIN(row_int(row, "n_ubatch"), row_int(row, "n_batch"));
}

QuernContextParams engine_context_params(const Row *row) {
    return (QuernContextParams){.pass_rows = rows_per_pass(row),
                                .threads = row_int(row, "n_threads"),
                                .key_type = row_text(row, "type_k"),
                                .value_type = row_text(row, "type_v"),
                                .rollback = row_text(row, "drafter") != NULL,
                                .cpus = row_cpus(row),
                                .batch_threads = row_int(row, "n_threads_batch"),
                                .batch_cpus = row_batch_cpus(row),
                                .bf16_inputs = row_is_true(row, "bf16_inputs")};
}

static void describe_device(Row *row, const DeviceInfo *device) {
    DeviceInfo cpu;
    if (qn_device_info(0, &cpu)) row_set_text(row, "cpu_info", cpu.description);
    if (!*device->name) return;
    row_set_text(row, "backends", device->backend);
    if (!is_cpu(device))
        row_set_text(row, "gpu_info", device->description);
    else if (!row_text(row, "isa"))
        row_set_text(row, "isa", device->isa);
}

static void describe_adapters(Row *row) {
    size_t count;
    const QuernAdapter *adapters = flag_adapters(&count);
    for (size_t i = 0; i < count; i++) {
        char *list;
        if (asprintf(&list, "%s%s%s:%g", i ? row_text(row, "lora") : "", i ? "," : "",
                     adapters[i].path, adapters[i].scale) < 0)
            return;
        row_set_text(row, "lora", list);
        free(list);
    }
}

static bool is_cpu_only(const char *cache_type) {
    return cache_type && cache_types[qn_type_named(cache_type)->id].cpu_only;
}

/* Such a cache changes where a model's ops run. */
static bool has_cpu_only_cache(const Row *row) {
    return is_cpu_only(row_text(row, "type_k")) || is_cpu_only(row_text(row, "type_v"));
}

static QuernContextParams cache_params(const Row *row) {
    return (QuernContextParams){.key_type = row_text(row, "type_k"),
                                .value_type = row_text(row, "type_v")};
}

static void lock_weights(Engine *engine, const Row *row) {
    const char *mode = row_text(row, "load_mode");
    if (!mode || strcmp(mode, LOCKED) != 0) return;
    QuernError why;
    engine->is_locked = !qn_model_lock(engine->model, &why);
    if (!engine->is_locked)
        report_warning("--mlock: %s; raise ulimit -l to lock all the weights", why.message);
}

static bool has_head(const Row *row) {
    return row_text(row, "drafter") && !strcmp(row_text(row, "drafter"), "head");
}

static QuernStatus use_head(Source **source, const Row *row, QuernError *err) {
    const char *path = row_text(row, "draft_filename");
    Source *side = NULL;
    if (path) TRY(qn_source_open(&side, path, SOURCE_HEAD_ONLY, err));
    TRY(qn_source_use_head(source, side, err));
    if (qn_source_head(*source)) return QUERN_OK;
    return FAIL(err, QUERN_ERR_ARGUMENT, "%s: has no prediction head", qn_source_name(*source));
}

static QuernStatus load(Engine *engine, const Row *row, QuernError *err) {
    TRY(choose_device(&engine->device, row, err));
    report_detail("loading %s", row_text(row, "model_filename"));
    qn_os_reset_peak_memory();
    if (row_is_true(row, "lacks_text")) return QUERN_OK;
    Source *source;
    if (row_text(row, "shape"))
        TRY(qn_source_shape(&source, row_text(row, "shape"), row_text(row, "preset"), err));
    else
        TRY(qn_source_open(&source, row_text(row, "model_filename"), 0, err));
    if (override_model(source, err) || (has_head(row) && use_head(&source, row, err))) {
        qn_source_close(source);
        return err->status;
    }
    const QuernContextParams context = cache_params(row);
    TRY(load_model(&engine->model, source, model_params(row, engine->device.name), &context, err));
    lock_weights(engine, row);
    /* A GPU that has none of the model's types gets nothing to run. */
    return qn_device_find(&engine->device, NULL, quern_model_device(engine->model), err);
}

QuernStatus engine_load_draft(const Engine *engine, QuernModel **model, const Row *row,
                              QuernError *err) {
    QuernModelParams params = model_params(row, engine->device.name);
    const QuernContextParams context = cache_params(row);
    params.context = &context;
    params.n_adapters = 0; /* they are the target's */
    return quern_model_open(model, row_text(row, "draft_filename"), &params, err);
}

QuernStatus engine_load_tower(const Engine *engine, Vision **vision, Source *source, Row *row,
                              QuernError *err) {
    const VisionParams params = {.model = batch_params(row, engine->device.name),
                                 .max_rows = row_int(row, "image_max_tokens")};
    if (!engine->model) qn_os_reset_peak_memory();
    TRY(qn_vision_open(vision, source, &params, engine->ctx, err));
    if (!engine->model) describe_model(row, qn_source_gguf(source));
    describe_tower(row, qn_source_gguf(source), qn_vision_info(*vision)->projector);
    DeviceInfo device;
    TRY(qn_device_find(&device, NULL, quern_model_device(qn_vision_model(*vision)), err));
    describe_device(row, &device);
    return QUERN_OK;
}

/* Weights lie on the NUMA nodes of the threads that loaded them. */
static bool same_model(const Row *a, const Row *b) {
    return rows_agree(a, b, "model_filename") && rows_agree(a, b, "devices") &&
           rows_same(a, b, "isa") && rows_same(a, b, "load_mode") &&
           rows_agree(a, b, "n_gpu_layers") && (rows_share_threads(a, b) || !qn_os_has_nodes()) &&
           has_cpu_only_cache(a) == has_cpu_only_cache(b) && has_head(a) == has_head(b) &&
           (!has_head(a) || rows_same(a, b, "draft_filename"));
}

QuernStatus engine_load(Engine *engine, Row *row, QuernError *err) {
    if (!same_model(engine->model_row, row)) {
        engine_free(engine);
        engine->model_row =
            json_copy(row); /* as it was planned, with no instruction set filled in */
        engine->load_failure.status = load(engine, row, &engine->load_failure);
        engine->load_peak = (int64_t)qn_os_peak_memory();
    }
    describe_device(row, &engine->device);
    describe_adapters(row);
    if (engine->load_failure.status) {
        *err = engine->load_failure;
        return err->status;
    }
    if (row_text(row, "load_mode") && !engine->is_locked) row_set_text(row, "load_mode", MAPPED);
    if (engine->model) describe_model(row, qn_source_gguf(qn_model_source(engine->model)));
    return QUERN_OK;
}

static size_t history_bytes(const Engine *engine, const Row *row, int64_t tokens, int sequences) {
    QuernContextParams params = engine_context_params(row);
    params.sequences = sequences;
    return qn_model_cache_bytes(engine->model, &params, (int)tokens);
}

/* A cache takes memory only as it fills, so one that is too large would get the sweep killed. */
static QuernStatus check_memory(const Engine *engine, const Row *row, int64_t length, int sequences,
                                QuernError *err) {
    const size_t needed = history_bytes(engine, row, length, sequences);
    DeviceInfo device;
    /* A GPU allocates it at once, and reports a lack itself. */
    if (!is_cpu(&engine->device) || !qn_device_info(0, &device) || needed <= device.free_memory)
        return QUERN_OK;
    return FAIL(err, QUERN_ERR_MEMORY, "the cache needs %zu MiB, but %zu MiB are free",
                needed >> 20, device.free_memory >> 20);
}

QuernStatus engine_start(Engine *engine, const Row *row, int64_t length, int sequences,
                         QuernError *err) {
    engine_stop(engine);
    const int most = settings.context ? settings.context : INT32_MAX;
    if (length > most)
        return FAIL(err, QUERN_ERR_FULL, "needs %lld tokens, but the context holds %d",
                    (long long)length, most);
    TRY(check_memory(engine, row, length, sequences, err));
    engine->n_sequences = sequences;
    qn_os_reset_peak_memory();

    engine->batch_rows = (int)MIN(row_int(row, "n_batch"), length);
    engine->tokens = calloc((size_t)engine->batch_rows, sizeof(int32_t));
    engine->sequences = calloc((size_t)engine->batch_rows, sizeof(int32_t));
    if (!engine->tokens || !engine->sequences) return FAIL_MEMORY(err);

    QuernContextParams params = engine_context_params(row);
    params.length = settings.context ? settings.context : (int32_t)length;
    if (has_entry(qn_model_graph(engine->model), ENTRY_ENCODER)) params.length += sequences;
    params.sequences = sequences;
    return quern_context_new(&engine->ctx, engine->model, &params, err);
}

void engine_stop(Engine *engine) {
    quern_context_free(engine->ctx);
    free(engine->tokens);
    free(engine->sequences);
    engine->ctx = NULL;
    engine->tokens = engine->sequences = NULL;
}

/* The token for a sequence that is to get `n_left` more after it. The first that an encoder-decoder
 * is fed are an input and its answer's start. With no room for the input's end, that comes extra.
 */
static QuernStatus next_token(Engine *engine, int32_t sequence, int index, int n_left,
                              int32_t *token, QuernError *err) {
    const Graph *g = qn_model_graph(engine->model);
    *token = (int32_t)(hash64(engine->seed++) % (uint64_t)g->vocab_size);
    if (!has_entry(g, ENTRY_ENCODER) || qn_sequence_floor(engine->ctx, sequence)) return QUERN_OK;
    if (n_left < 2) *token = n_left ? g->input_end : g->answer_start;
    if (index || n_left) return QUERN_OK;
    return qn_eval(engine->ctx,
                   &(Batch){.n_rows = 1, .tokens = &g->input_end, .sequences = &sequence}, err);
}

QuernStatus engine_feed(Engine *engine, int sequences, int count, QuernError *err) {
    Batch batch = {.tokens = engine->tokens, .sequences = engine->sequences};
    int most_rows = engine->batch_rows;
    if (count && qn_model_graph(engine->model)->kind == MODEL_ENCODER) {
        if (count > most_rows || quern_sequence_length(engine->ctx, 0))
            return FAIL(
                err, QUERN_ERR_UNSUPPORTED,
                "an encoder reads a prompt whole: it cannot generate, start from a depth or "
                "take one longer than a batch");
        most_rows -= most_rows % count;
    }
    for (int done = 0; done < sequences * count; done += batch.n_rows) {
        batch.n_rows = MIN(most_rows, sequences * count - done);
        for (int i = 0; i < batch.n_rows; i++) {
            const int sequence = (done + i) / count, index = (done + i) % count;
            engine->sequences[i] = sequence;
            TRY(next_token(engine, sequence, index, count - 1 - index, &engine->tokens[i], err));
        }
        TRY(qn_eval_probe(engine->ctx, &batch, &(Probe){0}, err)); /* takes encoders too */
    }
    return QUERN_OK;
}

QuernStatus engine_step(Engine *engine, int32_t sequence, QuernError *err) {
    int32_t token;
    TRY(next_token(engine, sequence, 0, 0, &token, err));
    const Batch batch = {.tokens = &token, .sequences = &sequence, .n_rows = 1};
    return qn_eval_probe(engine->ctx, &batch, &(Probe){0}, err);
}

void engine_note_memory(const Engine *engine, Row *row, int64_t tokens) {
    const int64_t peak = (int64_t)qn_os_peak_memory();
    if (peak) row_set_int(row, "peak_memory", MAX(peak, engine->load_peak));
    row_set_int(row, "cache_size",
                engine->model ? (int64_t)history_bytes(engine, row, tokens, engine->n_sequences)
                              : 0);
}

QuernStatus engine_limits(const Engine *engine, const Row *row, DeviceLimits *limits,
                          QuernError *err) {
    const QuernModelParams params =
        (row_int(row, "n_prompt") ? batch_params : model_params)(row, engine->device.name);
    return qn_device_limits(&params, limits, err);
}

QuernStatus engine_tower_limits(const Vision *vision, const Row *row, DeviceLimits *limits,
                                QuernError *err) {
    const QuernModelParams params = batch_params(row, quern_model_device(qn_vision_model(vision)));
    return qn_device_limits(&params, limits, err);
}

CostModel engine_cost_model(const Engine *engine, const Row *row, DeviceLimits limits) {
    const QuernContextParams params = engine_context_params(row);
    const double key_bytes = (double)type_bytes(qn_type_named(params.key_type), SPAN) / SPAN;
    const double value_bytes = (double)type_bytes(qn_type_named(params.value_type), SPAN) / SPAN;
    return (CostModel){qn_model_graph(engine->model), key_bytes, value_bytes, limits};
}

void engine_free(Engine *engine) {
    engine_stop(engine);
    quern_model_close(engine->model);
    json_decref(engine->model_row);
    *engine = (Engine){0};
}
