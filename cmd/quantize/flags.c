/* The options of quern-quantize, apart from those of calibration. */
#include <stdlib.h>
#include <string.h>

#include "common/input.h"
#include "quantize/job.h"

enum { MAX_OVERRIDES_BYTES = 1 << 20 };

Flags flags;
static TypeOverride *overrides;

static QuernStatus take_type(void *target, const char *name, QuernError *err) {
    const WeightType *type = qn_type_named(name);
    if (type && !type->encode)
        return FAIL(err, QUERN_ERR_ARGUMENT, "quern reads %s but cannot write it", type->name);
    if (!type) return FAIL(err, QUERN_ERR_ARGUMENT, "there is no type '%.200s'", name);
    *(const WeightType **)target = type;
    return QUERN_OK;
}

static QuernStatus take_override(void *target, const char *text, QuernError *err) {
    (void)target;
    const char *equals = strrchr(text, '=');
    if (!equals || equals == text)
        return FAIL(err, QUERN_ERR_ARGUMENT, "'%.200s' is not REGEX=TYPE", text);
    TypeOverride override;
    TRY(take_type(&override.type, equals + 1, err));
    TypeOverride *grown = reallocarray(overrides, flags.recipe.n_overrides + 1, sizeof(override));
    if (!grown) return FAIL_MEMORY(err);
    flags.recipe.overrides = overrides = grown;
    override.pattern = strndup(text, equals - text);
    if (!override.pattern) return FAIL_MEMORY(err);
    overrides[flags.recipe.n_overrides++] = override;
    return QUERN_OK;
}

static QuernStatus take_layer_range(char *item, QuernError *err) {
    char *dash = *item ? strchr(item + 1, '-') : NULL;
    if (dash) *dash = '\0';
    int64_t first, last;
    TRY(parse_integer(item, 0, MAX_LAYERS - 1, &first, err));
    TRY(parse_integer(dash ? dash + 1 : item, first, MAX_LAYERS - 1, &last, err));
    for (int64_t layer = first; layer <= last; layer++) flags.pruned[layer] = true;
    return QUERN_OK;
}

static QuernStatus take_layers(void *target, const char *text, QuernError *err) {
    (void)target;
    char *list = strdup(text);
    QuernStatus status = list ? QUERN_OK : FAIL_MEMORY(err);
    for (char *rest = list, *item; !status && (item = strsep(&rest, ","));)
        status = take_layer_range(item, err);
    free(list);
    return status;
}

static QuernStatus take_overrides(char *text, size_t size, QuernError *err) {
    static const char spaces[] = " \t\r\n";
    if (strlen(text) < size) return FAIL(err, QUERN_ERR_FORMAT, "is not UTF-8 text");
    char *rest, *word = strtok_r(text, spaces, &rest);
    if (!word) return FAIL(err, QUERN_ERR_FORMAT, "holds no REGEX=TYPE");
    for (; word; word = strtok_r(NULL, spaces, &rest)) TRY(take_override(NULL, word, err));
    return QUERN_OK;
}

QuernStatus read_overrides(FileId *id, QuernError *err) {
    TextInput input;
    char *text = NULL;
    size_t size;
    TRY(input_open(&input, flags.overrides_file, err));
    *id = input.id;
    QuernStatus status = input_read_settings(&input, MAX_OVERRIDES_BYTES, &text, &size, err);
    if (!status) {
        status = take_overrides(text, size, err);
        if (status) qn_error_prefix(err, input.name);
    }
    input_close(&input);
    free(text);
    return status;
}

QuernStatus check_flags(QuernError *err) {
    if (flags.included.count && flags.excluded.count)
        return FAIL(err, QUERN_ERR_ARGUMENT,
                    "--include-weights and --exclude-weights: give only one of them");
    if ((flags.included.count || flags.excluded.count) && !flags.imatrix)
        return FAIL(err, QUERN_ERR_ARGUMENT, "--%s-weights: needs --imatrix",
                    flags.included.count ? "include" : "exclude");
    if (flags.recipe_in && flags.recipe.pure)
        return FAIL(err, QUERN_ERR_ARGUMENT, "--pure: needs a TYPE, not --recipe");
    if (flags.recipe.leave_output && flags.recipe.output)
        return FAIL(err, QUERN_ERR_ARGUMENT,
                    "--leave-output-tensor and --output-tensor-type: give only one of them");
    return QUERN_OK;
}

void free_flags(void) {
    for (size_t i = 0; i < flags.recipe.n_overrides; i++) free((char *)overrides[i].pattern);
    free(overrides);
    qn_gguf_close(&flags.keys);
}

const Option type_options[] = {
    {.names = "--tensor-type",
     .value = "REGEX=TYPE",
     OPT_CALL(take_override, NULL),
     .help = "the type of tensors whose names match; may be repeated, and the first match counts"},
    {.names = "--tensor-type-file",
     .value = "FILE",
     OPT_STRING(&flags.overrides_file),
     .complete = COMPLETE_FILE,
     .help = "more of those, parted by spaces or line ends"},
    {.names = "--output-tensor-type",
     .value = "TYPE",
     OPT_CALL(take_type, &flags.recipe.output),
     .choices = names.types,
     .help = "the type of output.weight, or of embeddings tied to it"},
    {.names = "--token-embedding-type",
     .value = "TYPE",
     OPT_CALL(take_type, &flags.recipe.embedding),
     .choices = names.types,
     .help = "the type of token_embd.weight"},
    {.names = "--leave-output-tensor",
     OPT_SET(&flags.recipe.leave_output),
     .help = "copy output.weight as it is"},
    {.names = "--pure",
     OPT_SET(&flags.recipe.pure),
     .help = "use the base type for all tensors, not a mixture"},
    {.names = "--allow-requantize",
     OPT_SET(&flags.allow_requantize),
     .help = "convert tensors that are already quantized, although errors add up"},
    {.names = "--recipe",
     .value = "FILE",
     OPT_STRING(&flags.recipe_in),
     .complete = COMPLETE_FILE,
     .help = "in the place of TYPE, each tensor's type from a saved recipe or from another GGUF"},
    {.names = "--save-recipe",
     .value = "FILE",
     OPT_STRING(&flags.recipe_out),
     .complete = COMPLETE_FILE,
     .help = "write each tensor's type as JSON, even in a dry run"},
    {0},
};

const Option importance_options[] = {
    {.names = "--imatrix",
     .value = "FILE",
     OPT_STRING(&flags.imatrix),
     .complete = COMPLETE_FILE,
     .help = "weight the errors by an importance matrix, from quern-imatrix or llama-imatrix"},
    {.names = "--include-weights",
     .value = "TEXT",
     OPT_LIST(&flags.included),
     .help = "use it only for tensors whose names contain this; may be repeated"},
    {.names = "--exclude-weights",
     .value = "TEXT",
     OPT_LIST(&flags.excluded),
     .help = "do not use it for tensors whose names contain this; may be repeated"},
    {0},
};

const Option editing_options[] = {
    {.group = adapter_options},
    {.names = "--prune-layers",
     .value = "LIST",
     OPT_CALL(take_layers, NULL),
     .help = "leave out these layers, counted from 0, such as 20,21 or 20-22"},
    {.names = "--no-nextn --no-mtp",
     OPT_SET(&flags.no_head),
     .help = "leave out a checkpoint's multi-token-prediction head"},
    {0},
};

const Option output_options[] = {
    {.names = "--keep-split",
     OPT_SET(&flags.keep_split),
     .help = "write one shard for each shard of IN"},
    {.names = "--override-kv",
     .value = "KEY=TYPE:VALUE",
     OPT_CALL(parse_key_override, &flags.keys),
     .help = "set a key, whose TYPE is int, float, bool or str; may be repeated"},
    {.names = "--dry-run",
     OPT_SET(&flags.dry_run),
     .help = "report each tensor's type, size and error, and write no model"},
    {.names = "--no-errors",
     OPT_SET(&flags.skip_errors),
     .help = "do not measure errors, so that a dry run reads no weights"},
    {0},
};
