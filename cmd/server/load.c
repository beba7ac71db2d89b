/* From the flags to a running scheduler. Cheap checks come before the weights are read. */
#include <stdlib.h>

#include "common/drafting.h"
#include "common/generation.h"
#include "common/vision.h"
#include "config.h"
#include "graph/devices.h"
#include "run/context.h"
#include "server.h"
#include "tokenizer/encode.h"

enum { DEFAULT_SLOTS = 8, MAX_TEMPLATE_BYTES = 1 << 20 };

Server server;

static QuernStatus open_template_file(const char *path, QuernError *err) {
    TextInput input;
    TRY(input_open(&input, path, err));
    char *text = NULL;
    size_t size;
    QuernStatus status = input_read_settings(&input, MAX_TEMPLATE_BYTES, &text, &size, err);
    if (!status && (status = qn_chat_open(&server.chat, server.vocab, (Text){text, size}, err)))
        qn_error_prefix(err, input.name);
    input_close(&input);
    free(text);
    return status;
}

/* A model without a usable template of its own still serves the other routes. */
static QuernStatus open_chat(QuernError *err) {
    if (flags.template_file) return open_template_file(flags.template_file, err);
    if (flags.template)
        return qn_chat_open(&server.chat, server.vocab, text_of(flags.template), err);
    if (!qn_chat_open(&server.chat, server.vocab, (Text){0}, &server.no_chat)) return QUERN_OK;
    server.chat = NULL;
    report_note("%s; the chat routes are off", server.no_chat.message);
    return QUERN_OK;
}

static QuernStatus prepare_decoder(const Source *source, QuernError *err) {
    static const char *const embedding_flags[] = {"--embd-normalize", "--truncate"};
    for (size_t i = 0; i < COUNT(embedding_flags); i++)
        if (option_given(embedding_flags[i]))
            return FAIL(err, QUERN_ERR_UNSUPPORTED,
                        "%s: %s is not an encoder, and there is no --embeddings",
                        embedding_flags[i], qn_source_name(source));
    TRY(take_sampling_defaults(source, err));
    return open_chat(err);
}

/* Clients expect vectors of unit length, whatever the model declares. */
static QuernStatus prepare_encoder(Source *source, SchedulerParams *params,
                                   QuernContextParams *expected, QuernError *err) {
    const int pooling = flags.reranking ? POOLING_RANK : flags.pooling;
    TRY(qn_source_embed(source, pooling, err));
    TRY(qn_source_embedding(source, &server.embedding, err));
    const Embedding kind = server.embedding;
    if (kind.caveat) report_warning("%s: %s", qn_source_name(source), kind.caveat);
    if (params->normalizing == NORMALIZE_DECLARED && kind.pooling != POOLING_RANK)
        params->normalizing = kind.pooling == POOLING_NONE ? NORMALIZE_OFF : NORMALIZE_ON;
    server.lowercases = kind.lowercase && !qn_vocab_is_uncased(server.vocab);
    server.unit_vectors = params->normalizing == NORMALIZE_ON;

    QuernContextParams *context = &params->context;
    if (!option_given("--cache-type-k")) context->key_type = NULL;
    if (!option_given("--cache-type-v")) context->value_type = NULL;
    *expected = qn_embedder_context(&(EmbedParams){.context = *context}, &kind);
    params->drafting.most = 0;
    return QUERN_OK;
}

static bool asks_for_encoder(void) {
    return flags.embeddings || flags.reranking || flags.pooling != POOLING_DECLARED;
}

/* A model still serves text if a tower that nobody named cannot run. */
static QuernStatus do_without_tower(const QuernError *cause) {
    if (named_tower()) return cause->status;
    server.no_pictures = *cause;
    report_note("%s; pictures are off", cause->message);
    return QUERN_OK;
}

QuernStatus server_find_tower(const char *path, QuernError *err) {
    lacks_tower(path, &server.no_pictures);
    if (asks_for_encoder() && !named_tower()) return QUERN_OK;
    if (!QN_HAVE_IMAGES && may_have_tower(path)) {
        qn_error_set(err, QUERN_ERR_UNSUPPORTED,
                     "a vision tower needs a build with -Dimages=enabled");
        return do_without_tower(err);
    }
    return find_tower(&server.tower, path, err) ? do_without_tower(err) : QUERN_OK;
}

/* All zero if there is no tower to run. open_tower() reports any failure. */
static VisionInfo describe_tower(void) {
    const VisionParams params = vision_params();
    VisionInfo info;
    const bool runs = server.tower && !qn_vision_describe(&info, server.tower, &params, NULL);
    return runs ? info : (VisionInfo){0};
}

static QuernStatus open_tower(QuernError *err) {
    if (!server.tower) return QUERN_OK;
    VisionParams params = vision_params();
    DeviceInfo device;
    TRY(settle_device(&params.model, &device, err));
    Source *tower = server.tower;
    server.tower = NULL;
    if (qn_scheduler_open_tower(server.scheduler, tower, &params, err))
        return do_without_tower(err);

    const SchedulerInfo *info = qn_scheduler_info(server.scheduler);
    const char *notice = qn_model_placement(qn_vision_model(info->vision))->notice;
    if (*notice) report_warning("vision tower: %s", notice);
    warn_of_idle_bounds(&info->layout->tiling);
    return QUERN_OK;
}

/* The caller closes *draft, unless the draft model has taken it. */
static QuernStatus load_models(SchedulerParams *params, const char *draft_path, Source **draft,
                               QuernError *err) {
    Source *source;
    TRY(open_model_source(&source, server.path, err));
    const bool encoder = asks_for_encoder() || !qn_source_predicts(source);
    if (encoder && !named_tower()) {
        qn_source_close(server.tower);
        server.tower = NULL;
    }
    const VisionInfo tower = describe_tower();
    qn_allow_joins(&params->context, qn_joined_rows(&tower));
    QuernContextParams expected = qn_scheduler_context(params);
    QuernStatus status = open_model_vocab(&server.vocab, server.path, err);
    if (!status && encoder && draft_path)
        status = FAIL(err, QUERN_ERR_UNSUPPORTED, "-md: %s is an encoder", server.path);
    if (!status && encoder && server.tower)
        status = FAIL(err, QUERN_ERR_UNSUPPORTED, "-mm: %s is an encoder", server.path);
    if (!status)
        status = encoder ? prepare_encoder(source, params, &expected, err)
                         : prepare_decoder(source, err);
    if (!status && !encoder) status = open_drafter(&source, draft_path, server.vocab, draft, err);
    if (status) {
        qn_source_close(source);
        return status;
    }
    TRY(load_model(&server.model, source, engine_flags().model, &expected, err));
    if (tower.bytes) qn_model_set_aside(server.model, tower.bytes + USUAL_KEPT_ROW_BYTES);
    if (!*draft) return QUERN_OK;

    /* The draft model's context is as long, and the default has to hold both. */
    Capacity capacity;
    TRY(qn_capacity_for(&capacity, server.model, &expected, err));
    QuernContextParams target = expected;
    target.length = capacity.tokens;
    source = *draft;
    *draft = NULL;
    TRY(load_draft_model(&server.draft, source, &target, err));
    TRY(qn_capacity_beside(&capacity, server.model, server.draft, &expected, err));
    params->context.length = capacity.tokens;
    return QUERN_OK;
}

QuernStatus server_load(const char *path, const char *draft, QuernError *err) {
    const EngineFlags engine = engine_flags();
    server.path = path;
    server.name = flags.alias ? flags.alias : path;
    server.started = time(NULL);
    server.batch = engine.batch;
    SchedulerParams params = flags.scheduler;
    params.context = engine.context;
    params.context.sequences = flags.slots > 0 ? flags.slots : DEFAULT_SLOTS;
    params.drafting.least = draft_flags.least;
    params.drafting.most = MIN(draft_flags.most, MAX_DRAFT);
    params.drafting.lookup &= may_draft(DRAFT_LOOKUP);
    params.draft_context = draft_context;
    TRY(defaults_read(err));
    Source *draft_source = NULL;
    const QuernStatus status = load_models(&params, draft, &draft_source, err);
    qn_source_close(draft_source);
    TRY(status);

    params.vocab = server.vocab;
    params.drafting.model = server.draft;
    params.drafting.head = qn_model_head(server.model);
    TRY(qn_scheduler_new(&server.scheduler, server.model, &params, err));
    TRY(open_tower(err));
    server.info = *qn_scheduler_info(server.scheduler);
    if (server.info.encoder) return QUERN_OK;
    const int32_t trained = quern_model_context_length(server.model);
    if (server.info.max_tokens > trained)
        report_note("-c %d: the model was made for %d tokens in one request",
                    server.info.max_tokens, trained);
    if (server.info.max_tokens < trained && !engine.context.length)
        report_note(
            "the context holds %d of the model's %d tokens, as many as fit; -c sets another",
            server.info.max_tokens, trained);
    const Sampling sampling = flag_sampling(server.vocab);
    TRY(qn_generation_check_sampling(&sampling, server.info.vocab_size, err));
    const ContextShift shift = {.on = generation_flags.shift};
    TRY(qn_generation_check_shift(&shift, qn_model_graph(server.model), err));
    TRY(qn_lexicon_new(&server.lexicon, server.vocab, server.info.vocab_size, err));
    return defaults_check(err);
}

void server_unload(void) {
    qn_scheduler_free(server.scheduler);
    qn_source_close(server.tower);
    defaults_free();
    qn_lexicon_free(server.lexicon);
    qn_chat_close(server.chat);
    quern_vocab_close(server.vocab);
    quern_model_close(server.draft);
    quern_model_close(server.model);
}
