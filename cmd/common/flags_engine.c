#include <string.h>
#include <strings.h>

#include "cli/json_out.h"
#include "common/flags.h"
#include "run/model.h"

static EngineFlags flags;
static int32_t gpu_layers = GPU_LAYERS_AUTO, bf16_inputs;
static bool lock_weights;

const char *const cache_type_names[] = {"f32", "f16", "q8_0", "q4_0", NULL};
const char *const isa_names[] = {"scalar", "avx2", "avx512", "neon", NULL};

static int list_devices(const char *value) {
    (void)value;
    DeviceInfo device;
    if (!cli.json) {
        for (int i = 0; qn_device_info(i, &device); i++)
            if (device.trouble)
                printf("%s: %s (%s)\n", device.name, device.description, device.trouble);
            else
                printf("%s: %s (%s%s%zu MiB free)\n", device.name, device.description,
                       device.isa ? device.isa : "", device.isa ? ", " : "",
                       device.free_memory >> 20);
        return EXIT_OK;
    }
    json_t *list = json_array();
    for (int i = 0; qn_device_info(i, &device); i++)
        list_add(&list, json_pack("{ss ss so ss? sI ss*}", "name", device.name, "backend",
                                  device.backend, "description", json_text(device.description),
                                  "isa", device.isa, "free_memory", (json_int_t)device.free_memory,
                                  "trouble", device.trouble));
    QuernError err;
    return print_json(list, &err) ? report_error(&err) : EXIT_OK;
}

const char *device_named(DeviceInfo *device, const char *name) {
    if (strcmp(name, "none") == 0) name = "cpu"; /* llama.cpp's word for no GPU */
    if (strcmp(name, "auto") == 0) return "auto";
    return qn_device_find(device, NULL, name, NULL) == QUERN_ERR_UNSUPPORTED ? NULL : device->name;
}

QuernStatus parse_device(void *target, const char *name, QuernError *err) {
    static DeviceInfo devices[2]; /* they hold the names */
    *(const char **)target = device_named(&devices[target != &flags.model.device], name);
    if (*(const char **)target) return QUERN_OK;
    qn_error_set(err, QUERN_ERR_ARGUMENT, "there is no device '%.200s'", name);
    qn_error_hint(err, "--list-devices shows those that there are");
    return QUERN_ERR_ARGUMENT;
}

QuernStatus parse_gpu_layers(void *target, const char *value, QuernError *err) {
    int64_t layers = strcmp(value, "all") == 0 ? GPU_LAYERS_ALL : GPU_LAYERS_AUTO;
    if (strcmp(value, "auto") != 0 && strcmp(value, "all") != 0)
        TRY(parse_integer(value, GPU_LAYERS_ALL, INT32_MAX, &layers, err));
    *(int32_t *)target = (int32_t)layers;
    return QUERN_OK;
}

void set_offload(QuernModelParams *params, const char *device, int32_t layers) {
    if (!device) device = params->isa ? "cpu" : "auto";
    params->device = layers ? device : "cpu";
    params->gpu_layers = layers == GPU_LAYERS_ALL ? INT32_MAX : MAX(layers, 0);
}

const char *flag_device(void) {
    return flags.model.device;
}

QuernStatus settle_device(QuernModelParams *params, DeviceInfo *device, QuernError *err) {
    static char last_notice[NOTICE_SIZE];
    DeviceChoice choice;
    TRY(qn_choose_device(&choice, params, progress_show, err));
    progress_clear();
    *device = choice.device;
    params->device = device->name;
    if (!*choice.notice || !strcmp(choice.notice, last_notice)) return QUERN_OK;
    report_warning("%s", choice.notice);
    memcpy(last_notice, choice.notice, NOTICE_SIZE);
    return QUERN_OK;
}

QuernStatus load_model(QuernModel **model, Source *source, QuernModelParams params,
                       const QuernContextParams *context, QuernError *err) {
    DeviceInfo device;
    const QuernStatus status = settle_device(&params, &device, err);
    if (status) {
        qn_source_close(source);
        return status;
    }
    params.context = context;
    TRY(qn_model_load(model, source, &params, err));
    QuernError why;
    if (lock_weights && qn_model_lock(*model, &why))
        report_warning("--mlock: %s; raise ulimit -l to lock all the weights", why.message);
    const Placement *placement = qn_model_placement(*model);
    if (*placement->notice)
        report_warning("%s", placement->notice);
    else if (placement->in_use != only_device(HOST))
        report_detail("%s has %d of %d layers", quern_model_device(*model), placement->n_offloaded,
                      qn_model_graph(*model)->n_layers);
    return QUERN_OK;
}

const Option device_options[] = {
    {.names = "-dev --device",
     .value = "NAME",
     OPT_CALL(parse_device, &flags.model.device),
     .choices = CHOICES("auto", "cpu", "cuda0", "vulkan0"),
     .help = "the device to run on; auto takes a discrete GPU that passes its self-test"},
    {.names = "--list-devices", OPT_ACTION(list_devices), .help = "print the usable devices"},
    {.names = "-ngl --n-gpu-layers --gpu-layers",
     .value = "N",
     OPT_CALL(parse_gpu_layers, &gpu_layers),
     .help = "layers on the GPU, or all (default: auto, as many as fit)"},
    {.names = "--isa",
     .value = "NAME",
     OPT_STRING(&flags.model.isa),
     .choices = isa_names,
     .help = "the instruction set, if not the best that the CPU has"},
    {0},
};

static const char *const load_modes[] = {"mmap", "mlock", "mmap+mlock", "none", "dio", NULL};

static QuernStatus take_load_mode(void *lock, const char *name, QuernError *err) {
    int32_t index;
    TRY(parse_choice(name, load_modes, &index, err));
    *(bool *)lock = strstr(name, "mlock");
    return QUERN_OK;
}

const Option lock_options[] = {
    {.names = "--mlock", OPT_SET(&lock_weights), .help = "keep the weights from being swapped out"},
    {.names = "-lm --load-mode",
     .value = "MODE",
     OPT_CALL(take_load_mode, &lock_weights),
     .choices = load_modes,
     .help = "the two with mlock do the same; the file is mapped in every mode"},
    {0},
};

const Option engine_options[] = {
    {.heading = "Engine", .group = cpu_options},
    {.group = batch_cpu_options},
    {.names = "-c --ctx-size",
     .value = "N",
     OPT_INT(&flags.context.length, 0, INT32_MAX),
     .help = "tokens that the context holds (default: the model's context length, or as much of it "
             "as fits in memory)"},
    {.names = "-b --batch-size",
     .value = "N",
     OPT_INT(&flags.batch, 1, INT32_MAX),
     .initial = "2048",
     .help = "the most tokens in one batch"},
    {.names = "-ub --ubatch-size",
     .value = "N",
     OPT_INT(&flags.context.pass_rows, 1, INT32_MAX),
     .initial = "512",
     .help = "the most rows in one pass"},
    {.names = "-ctk --cache-type-k",
     .value = "TYPE",
     OPT_STRING(&flags.context.key_type),
     .choices = cache_type_names,
     .initial = "f16",
     .help = "the type of cached keys"},
    {.names = "-ctv --cache-type-v",
     .value = "TYPE",
     OPT_STRING(&flags.context.value_type),
     .choices = cache_type_names,
     .initial = "f16",
     .help = "the type of cached values"},
    BF16_INPUTS_OPTION(&bf16_inputs, "off"),
    {.group = device_options},
    {.group = lock_options},
    {.group = adapter_options},
    {.group = override_options},
    {0},
};

EngineFlags engine_flags(void) {
    EngineFlags result = flags;
    set_cpu_flags(&result.model, &result.context);
    set_offload(&result.model, flags.model.device, gpu_layers);
    result.model.adapters = flag_adapters(&result.model.n_adapters);
    result.context.bf16_inputs = bf16_inputs;
    if (flags.batch) result.context.pass_rows = MIN(flags.context.pass_rows, flags.batch);
    return result;
}
