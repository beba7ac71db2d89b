/* llama.cpp's flags for a draft model, under their old and new names. */
#include <stdlib.h>
#include <string.h>

#include "common/drafting.h"
#include "common/fetch.h"
#include "model/embedding.h"
#include "model/head.h"
#include "model/source/checkpoint.h"
#include "run/model.h"

DraftFlags draft_flags;

#define FLAG(field) (&draft_flags.field)

static const char *const type_names[] = {"none",         "draft-simple", "draft-mtp",
                                         "ngram-simple", "ngram-map-k",  "ngram-map-k4v",
                                         "ngram-mod",    "ngram-cache",  NULL};

/* Lookup stands for all of llama.cpp's n-gram drafters. */
static QuernStatus parse_kinds(void *target, const char *list, QuernError *err) {
    static const unsigned kinds[] = {DRAFT_NONE, DRAFT_MODEL, DRAFT_HEAD, DRAFT_LOOKUP};
    do {
        char name[32];
        int32_t index;
        const size_t length = strcspn(list, ",");
        snprintf(name, sizeof(name), "%.*s", (int)MIN(length, sizeof(name)), list);
        TRY(parse_choice(name, type_names, &index, err));
        *(unsigned *)target |= kinds[MIN((size_t)index, COUNT(kinds) - 1)];
        list += length;
    } while (*list++);
    return QUERN_OK;
}

const Option draft_options[] = {
    {.names = "--spec-type",
     .value = "TYPES",
     OPT_CALL(parse_kinds, FLAG(kinds)),
     .choices = type_names,
     .help = "only these drafters, with commas between: draft-mtp is a prediction head, "
             "draft-simple a draft model, and each ngram type lookup"},
    {.names = "-md --model-draft --spec-draft-model",
     .value = "PATH",
     OPT_STRING(FLAG(path)),
     .complete = COMPLETE_GGUF,
     .help = "draft with this prediction head, or this smaller model with the same vocabulary"},
    {.names = "-hfd -hfrd --hf-repo-draft --spec-draft-hf",
     .value = "REPO[:TYPE]",
     OPT_STRING(FLAG(repo)),
     .help = "fetch that model from the hub"},
    {.names = "--draft-max --spec-draft-n-max --draft --draft-n",
     .value = "N",
     OPT_INT(FLAG(most), 0, INT32_MAX),
     .initial = "15",
     .help = "the most tokens in a draft; none is ever longer than 15, and 0 turns drafting off"},
    {.names = "--draft-min --spec-draft-n-min --draft-n-min",
     .value = "N",
     OPT_INT(FLAG(least), 0, MAX_DRAFT),
     .initial = "0",
     .help = "draft this many where there are guesses, even if it is slower"},
    {.names = "-devd --device-draft --spec-draft-device",
     .value = "NAME",
     OPT_CALL(parse_device, FLAG(device)),
     .help = "the draft model's device (default: as -dev)"},
    {.names = "-ngld --gpu-layers-draft --n-gpu-layers-draft --spec-draft-ngl",
     .value = "LAYERS",
     OPT_CALL(parse_gpu_layers, FLAG(gpu_layers)),
     .help = "its layers on the GPU (default: as -ngl, or auto with -devd)"},
    {.names = "-td --threads-draft --spec-draft-threads",
     .value = "N",
     OPT_INT(FLAG(threads), -1, MAX_THREADS),
     .help = "its threads (default: as -t)"},
    {.names = "-tbd --threads-batch-draft --spec-draft-threads-batch",
     .value = "N",
     OPT_INT(FLAG(batch_threads), -1, MAX_THREADS),
     .help = "its threads for prompts (default: -td if given, or else as -tb)"},
    {.names = "-cd --ctx-size-draft --spec-draft-ctx-size",
     .value = "N",
     OPT_INT(FLAG(length), 0, INT32_MAX),
     .help = "the most tokens of a text that it holds (default: as -c)"},
    {.names = "-ctkd --cache-type-k-draft --spec-draft-type-k",
     .value = "TYPE",
     OPT_STRING(FLAG(key_type)),
     .choices = cache_type_names,
     .help = "the type of its cached keys (default: as -ctk)"},
    {.names = "-ctvd --cache-type-v-draft --spec-draft-type-v",
     .value = "TYPE",
     OPT_STRING(FLAG(value_type)),
     .choices = cache_type_names,
     .help = "the type of its cached values (default: as -ctv)"},
    {0},
};

static const DraftFlags *const flags = &draft_flags;

int check_draft_usage(void) {
    if (flags->path && flags->repo) return report_usage("-md and -hfd: give only one of them");
    if (flags->least > flags->most)
        return report_usage("--draft-min: %d is more than --draft-max, %d", flags->least,
                            flags->most);
    return EXIT_OK;
}

bool may_draft(unsigned kind) {
    if (!flags->most || flags->kinds & DRAFT_NONE) return false;
    return !flags->kinds || flags->kinds & kind;
}

static bool asks_for_head(void) {
    return (flags->kinds & (DRAFT_HEAD | DRAFT_MODEL | DRAFT_NONE)) == DRAFT_HEAD;
}

int find_draft(const char **path, char **fetched) {
    int status = EXIT_OK;
    if (flags->repo && asks_for_head())
        status = fetch_model_as(fetched, flags->repo, (HubParams){.kind = HUB_GGUF, .head = true});
    if (flags->repo && !status && !(*fetched && **fetched)) {
        free(*fetched);
        status = fetch_model(fetched, flags->repo, false);
    }
    *path = flags->repo ? *fetched : flags->path;
    return status;
}

static QuernStatus use_head_at(Source **target, const char *path, QuernError *err) {
    Source *side;
    TRY(qn_source_open(&side, path, SOURCE_HEAD_ONLY, err));
    return qn_source_use_head(target, side, err);
}

static QuernStatus find_head(Source **target, QuernError *err) {
    TRY(qn_source_use_head(target, NULL, err));
    if (qn_source_head(*target) || qn_checkpoint_hyper(*target) ||
        !qn_source_may_have_head(*target))
        return QUERN_OK;
    char *path;
    TRY(fetch_model_head(&path, err));
    const QuernStatus status = path ? use_head_at(target, path, err) : QUERN_OK;
    free(path);
    return status;
}

/* A head that was not asked for is no reason to fail. */
static QuernStatus use_own_head(Source **target, QuernError *err) {
    const QuernStatus status = find_head(target, err);
    if (status == QUERN_ERR_MEMORY || (status && asks_for_head())) return status;
    if (status) report_warning("no prediction head drafts: %s", err->message);
    if (qn_source_head(*target) || !asks_for_head()) return QUERN_OK;
    qn_error_set(err, QUERN_ERR_ARGUMENT, "--spec-type draft-mtp: %s has no prediction head",
                 qn_source_name(*target));
    qn_error_hint(err, "-md takes one from another file");
    return QUERN_ERR_ARGUMENT;
}

QuernStatus open_drafter(Source **target, const char *path, const QuernVocab *vocab, Source **draft,
                         QuernError *err) {
    *draft = NULL;
    if (!path) return may_draft(DRAFT_HEAD) ? use_own_head(target, err) : QUERN_OK;
    if (flags->kinds & DRAFT_NONE) return QUERN_OK;
    if (asks_for_head()) return use_head_at(target, path, err);
    TRY(qn_source_open(draft, path, 0, err));
    if (qn_source_is_head(*draft)) {
        Source *side = *draft;
        *draft = NULL;
        return qn_source_use_head(target, side, err);
    }
    TRY(qn_source_need_decoder(*draft, err));
    if (vocab) return check_draft_model(path, vocab, err);
    report_note("%s: not checked, since the target has no vocabulary", path);
    return QUERN_OK;
}

QuernContextParams draft_context(QuernContextParams params) {
    if (flags->threads > 0) params.threads = params.batch_threads = flags->threads;
    if (flags->batch_threads > 0) params.batch_threads = flags->batch_threads;
    if (flags->key_type) params.key_type = flags->key_type;
    if (flags->value_type) params.value_type = flags->value_type;
    if (flags->length && (!params.length || flags->length < params.length))
        params.length = flags->length;
    return params;
}

QuernStatus load_draft_model(QuernModel **model, Source *source, const QuernContextParams *context,
                             QuernError *err) {
    QuernModelParams params = engine_flags().model;
    params.n_adapters = 0; /* they are the target's */
    const char *device = flags->device ? flags->device : flag_device();
    if (option_given("--gpu-layers-draft"))
        set_offload(&params, device, flags->gpu_layers);
    else if (flags->device)
        set_offload(&params, device, GPU_LAYERS_AUTO);

    /* The target's length counts all its sequences, so -cd would understate the room to leave. */
    QuernContextParams expected = draft_context(*context);
    if (context->sequences > 1) expected.length = context->length;
    return load_model(model, source, params, &expected, err);
}
