/* llama.cpp's flags for a draft model, under their old and new names. */
#include "common/drafting.h"
#include "run/model.h"

DraftFlags draft_flags;

#define FLAG(field) (&draft_flags.field)

const Option draft_options[] = {
    {.names = "-md --model-draft --spec-draft-model",
     .value = "PATH",
     OPT_STRING(FLAG(path)),
     .complete = COMPLETE_GGUF,
     .help = "draft with this smaller model, which has the same vocabulary"},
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
