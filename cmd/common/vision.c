#include "common/vision.h"

#include <stdlib.h>

#include "common/fetch.h"

static struct {
    const char *path;
    int32_t min_rows, max_rows;
    bool refused, on_cpu;
} flags;

const Option vision_options[] = {
    {.names = "-mm --mmproj",
     .value = "FILE",
     OPT_STRING(&flags.path),
     .complete = COMPLETE_GGUF,
     .help = "the vision file (default: a checkpoint folder's own tower, or the file beside the "
             "model of -hf)"},
    {.names = "--mmproj-auto",
     OPT_CLEAR(&flags.refused),
     .help = "take that default (the default)"},
    {.names = "--no-mmproj --no-mmproj-auto",
     OPT_SET(&flags.refused),
     .help = "use no vision tower, and so refuse pictures"},
    {.names = "--mmproj-offload",
     OPT_CLEAR(&flags.on_cpu),
     .help = "run the tower on the model's device (the default)"},
    {.names = "--no-mmproj-offload", OPT_SET(&flags.on_cpu), .help = "run it on the CPU"},
    {.names = "--image-min-tokens",
     .value = "N",
     OPT_INT(&flags.min_rows, -1, MAX_CONTEXT),
     .help = "the fewest tokens for a picture, where the model can vary them (default: its own)"},
    {.names = "--image-max-tokens",
     .value = "N",
     OPT_INT(&flags.max_rows, -1, MAX_CONTEXT),
     .help = "likewise, the most"},
    {0},
};

int check_vision_usage(void) {
    if (flags.max_rows > 0 && flags.min_rows > flags.max_rows)
        return report_usage("--image-min-tokens %d: is more than --image-max-tokens %d",
                            flags.min_rows, flags.max_rows);
    return EXIT_OK;
}

/* Compose files pass on a name that is empty. */
const char *named_tower(void) {
    return flags.path && *flags.path ? flags.path : NULL;
}

bool may_have_tower(const char *model_path) {
    return !flags.refused &&
           (named_tower() || option_given("--hf-repo") || qn_checkpoint_has_tower(model_path));
}

QuernStatus find_tower(Source **tower, const char *model_path, QuernError *err) {
    *tower = NULL;
    if (flags.refused) return QUERN_OK;
    if (named_tower()) return qn_source_open(tower, flags.path, SOURCE_VISION, err);
    if (qn_checkpoint_has_tower(model_path))
        return qn_source_open(tower, model_path, SOURCE_VISION, err);
    char *fetched;
    TRY(fetch_model_tower(&fetched, err));
    const QuernStatus status =
        fetched ? qn_source_open(tower, fetched, SOURCE_VISION, err) : QUERN_OK;
    free(fetched);
    return status;
}

QuernStatus lacks_tower(const char *model_path, QuernError *err) {
    if (flags.refused) return FAIL(err, QUERN_ERR_ARGUMENT, "--no-mmproj: no picture can be read");
    qn_error_set(err, QUERN_ERR_ARGUMENT, "%s: has no vision tower, so it cannot read a picture",
                 model_path);
    qn_error_hint(err, "if the model has a vision file (mmproj), name that with -mm");
    return QUERN_ERR_ARGUMENT;
}

VisionParams vision_params(void) {
    VisionParams params = {.model = engine_flags().model,
                           .min_rows = MAX(flags.min_rows, 0),
                           .max_rows = MAX(flags.max_rows, 0)};
    params.model.n_adapters = 0; /* they are the text model's */
    if (flags.on_cpu) params.model.device = "cpu";
    return params;
}

void warn_of_idle_bounds(const Tiling *tiling) {
    if ((flags.min_rows > 0 || flags.max_rows > 0) && !tiles_vary(tiling->rule))
        report_warning("--image-%s-tokens: no effect, as this model's tiles have one size",
                       flags.max_rows > 0 ? "max" : "min");
}
