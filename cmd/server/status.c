/* The routes that describe the server. */
#include <stdlib.h>

#include "common/flags.h"
#include "run/model.h"
#include "settings.h"
#include "tokenizer/encode.h"

QuernStatus get_health(Request *r, QuernError *err) {
    if (qn_scheduler_health(server.scheduler, NULL))
        return REFUSE(r, 503, err, "the server has lost its device");
    return reply_json(r, json_pack("{ss}", "status", "ok"), err);
}

static json_t *describe_model(void) {
    const Gguf *gguf = qn_source_gguf(qn_model_source(server.model));
    json_int_t n_params = 0, size = 0;
    for (const GgufTensor *t = gguf->tensors; t < gguf->tensors + gguf->n_tensors; t++) {
        n_params += t->dims[0] * tensor_rows(t);
        size += (json_int_t)t->size;
    }
    const GgufTensor *table = qn_gguf_tensor(gguf, "token_embd.weight");
    /* clang-format off */
    return json_pack("{so ss sI ss s{si si si sI sI sI}}",
        "id", json_text(server.name),
        "object", "model",
        "created", (json_int_t)server.started,
        "owned_by", "quern",
        "meta",
            "n_vocab", qn_vocab_size(server.vocab),
            "n_ctx", server.info.max_tokens,
            "n_ctx_train", quern_model_context_length(server.model),
            "n_embd", (json_int_t)(table ? table->dims[0] : 0),
            "n_params", n_params,
            "size", size);
    /* clang-format on */
}

/* llama.cpp's clients look for these in a second list, which has Ollama's shape. */
static json_t *describe_capabilities(void) {
    json_t *list = json_pack("[s]", server.info.encoder ? "embedding" : "completion");
    if (server.info.layout) list_add(&list, json_string("multimodal"));
    return json_pack("{so so ss so}", "name", json_text(server.name), "model",
                     json_text(server.name), "type", "model", "capabilities", list);
}

QuernStatus get_models(Request *r, QuernError *err) {
    return reply_json(r,
                      json_pack("{ss s[o] s[o]}", "object", "list", "data", describe_model(),
                                "models", describe_capabilities()),
                      err);
}

QuernStatus get_model(Request *r, QuernError *err) {
    if (strcmp(r->tail, server.name) != 0)
        return REFUSE(r, 404, err, "%.200s: there is no such model", r->tail);
    return reply_json(r, describe_model(), err);
}

static json_t *affix_text(bool after) {
    size_t count;
    const int32_t *ids = qn_vocab_affix(server.vocab, after, &count);
    const int32_t eos = qn_vocab_eos(server.vocab);
    return after && eos != NO_TOKEN ? detokenized(&eos, 1) : detokenized(ids, count);
}

QuernStatus get_props(Request *r, QuernError *err) {
    const Settings settings = default_settings();
    const Text template = server.chat ? qn_chat_source(server.chat) : TEXT("");
    /* clang-format off */
    return reply_json(r, json_pack("{s{si so} si so so so so so s{sb sb sb} ss sb sb ss+}",
        "default_generation_settings",
            "n_ctx", server.info.max_tokens,
            "params", describe_settings(&settings, settings.sampling.base.seed),
        "total_slots", server.info.slots,
        "model_alias", json_text(server.name),
        "model_path", json_text(server.path),
        "chat_template", json_bytes(template.data, template.size),
        "bos_token", affix_text(false),
        "eos_token", affix_text(true),
        "modalities", "vision", server.info.layout != NULL, "video", false, "audio", false,
        "media_marker", MEDIA_MARKER,
        "endpoint_slots", !flags.hides_slots,
        "endpoint_metrics", true,
        "build_info", "quern-", quern_version()), err);
    /* clang-format on */
}

QuernStatus get_adapters(Request *r, QuernError *err) {
    size_t count;
    const QuernAdapter *adapters = flag_adapters(&count);
    json_t *list = json_array();
    for (size_t i = 0; i < count; i++)
        list_add(&list, json_pack("{sI so sf}", "id", (json_int_t)i, "path",
                                  json_text(adapters[i].path), "scale", adapters[i].scale));
    return reply_json(r, list, err);
}

/* Those that llama.cpp has keep its names, for the dashboards that people have. */
QuernStatus get_metrics(Request *r, QuernError *err) {
    const SchedulerStats s = qn_scheduler_stats(server.scheduler);
    const struct {
        const char *name, *help;
        double value;
    } metrics[] = {
        {"llamacpp:prompt_tokens_total", "Prompt tokens computed", s.prompt_tokens},
        {"llamacpp:prompt_seconds_total", "Time spent on prompts", s.prompt_seconds},
        {"llamacpp:prompt_tokens_seconds", "Mean prompt tokens per second",
         ratio(s.prompt_tokens, s.prompt_seconds)},
        {"llamacpp:tokens_predicted_total", "Tokens generated", s.predicted_tokens},
        {"llamacpp:tokens_predicted_seconds_total", "Time spent generating", s.predict_seconds},
        {"llamacpp:predicted_tokens_seconds", "Mean generated tokens per second",
         ratio(s.predicted_tokens, s.predict_seconds)},
        {"llamacpp:requests_processing", "Prompts that are running", s.running},
        {"llamacpp:requests_deferred", "Prompts that are waiting", s.waiting},
        {"llamacpp:n_decode_total", "Passes through the model", s.prompt_passes + s.decode_passes},
        {"llamacpp:n_busy_slots_per_decode", "Mean prompts in a generating pass",
         ratio(s.decode_turns, s.decode_passes)},
        {"llamacpp:kv_cache_usage_ratio", "Share of the cache's pages in use",
         ratio(s.pages_used, s.pages)},
        {"llamacpp:spec_decode_num_draft_tokens_total", "Tokens drafted", s.drafted_tokens},
        {"llamacpp:spec_decode_num_accepted_tokens_total", "Drafted tokens accepted",
         s.accepted_tokens},
        {"quern:cached_tokens_total", "Prompt tokens found in the cache", s.cached_tokens},
        {"quern:tiles_encoded_total", "Tiles of pictures encoded", s.tiles},
        {"quern:tiles_seconds_total", "Time spent on those", s.tile_seconds},
        {"quern:finished_total", "Prompts that ran to their end", s.finished},
        {"quern:cancelled_total", "Prompts whose client left", s.cancelled},
        {"quern:failed_total", "Prompts that failed while running", s.failed},
        {"quern:refused_total", "Prompts that found the queue full", s.refused},
        {"quern:evictions_total", "Idle caches dropped to make room", s.evictions},
        {"quern:preemptions_total", "Running prompts put back to make room", s.preemptions},
    };
    for (size_t i = 0; i < COUNT(metrics); i++) {
        const char *name = metrics[i].name;
        char lines[512];
        snprintf(lines, sizeof(lines), "# HELP %s %s.\n# TYPE %s %s\n%s %.15g\n", name,
                 metrics[i].help, name,
                 text_ends(text_of(name), TEXT("_total")) ? "counter" : "gauge", name,
                 metrics[i].value);
        TRY(reply_text(r, "text/plain; version=0.0.4", lines, err));
    }
    return QUERN_OK;
}
