#include "settings.h"

#include <string.h>
#include <unistd.h>

#include "base/pool.h"
#include "cmd/harness/commit.h"
#include "common/flags.h"
#include "model/source/source.h"
#include "quant/presets.h"
#include "sheet.h"

Settings settings;

static json_t *all_lists;

static json_t *new_list(void) {
    if (!all_lists) all_lists = json_array();
    json_t *list = json_array();
    return json_array_append_new(all_lists, list) ? NULL : list;
}

void settings_free(void) {
    json_decref(all_lists);
}

QuernStatus axis_add(void *target, const char *text, QuernError *err) {
    Axis *axis = target;
    if (!axis->values) axis->values = new_list();
    if (axis->max) return list_add_numbers(axis->values, text, axis->min, axis->max, err);
    return list_add_words(axis->values, text, axis->choices, err);
}

json_t *axis_values(Axis *axis) {
    if (!axis->values && axis->initial) axis_add(axis, axis->initial, NULL);
    return axis->values;
}

const char *first_given(const char *const *names) {
    while (*names && !option_given(*names)) names++;
    return *names;
}

/* Those that quern lacks give rows with an error. */
static const char *const llama_cache_types[] = {"f32",  "f16",  "q8_0", "q4_0",   "bf16",
                                                "q4_1", "q5_0", "q5_1", "iq4_nl", NULL};

static Axis paths, repos, repo_files;
static Axis shapes = {.choices = qn_shape_names};
static Axis presets = {.initial = "Q4_K_M"};
static Axis devices = {.field = "devices", .initial = "auto"};
static Axis isa = {.field = "isa", .choices = isa_names};
static Axis gpu_layers = {.field = "n_gpu_layers", .initial = "-1", .min = -1, .max = INT32_MAX};
static Axis batch = {.field = "n_batch", .initial = "2048", .min = 1, .max = MAX_TEST_TOKENS};
static Axis ubatch = {.field = "n_ubatch", .initial = "512", .min = 1, .max = MAX_TEST_TOKENS};
static Axis type_k = {.field = "type_k", .initial = "f16", .choices = llama_cache_types};
static Axis type_v = {.field = "type_v", .initial = "f16", .choices = llama_cache_types};
static Axis load_modes = {.field = "load_mode"};
static Axis bf16_inputs = {.field = "bf16_inputs", .max = 1};
static int flash_attention = -1;
static Axis threads = {.field = "n_threads", .min = -1, .max = MAX_THREADS};
static Axis batch_threads = {.field = "n_threads_batch", .min = -1, .max = MAX_THREADS};
static Axis mask = {.field = "cpu_mask"}, batch_mask = {.field = "cpu_mask_batch"};
static Axis strict = {.field = "cpu_strict", .max = 1};
static Axis batch_strict = {.field = "cpu_strict_batch", .max = 1};
static Axis numa = {.field = "numa", .choices = qn_numa_names};

#define LOAD_MODES CHOICES("mmap", "mlock", "mmap+mlock", "none", "dio")

QuernStatus axis_add_paths(void *target, const char *text, QuernError *err) {
    Axis *axis = target;
    if (!axis->values) axis->values = new_list();
    return list_add_paths(axis->values, text, err);
}

/* Attention is always fused, so any list gives one row. It says 1, or -1 if the list left it open.
 */
static QuernStatus take_flash(void *target, const char *text, QuernError *err) {
    json_auto_t *words = json_array();
    TRY(list_add_words(
        words, text,
        CHOICES("on", "1", "auto", "-1", "off", "0", "true", "false", "enabled", "disabled"), err));
    for (size_t i = 0; i < json_array_size(words); i++) {
        const char *word = json_string_value(json_array_get(words, i));
        if (strcmp(word, "auto") != 0 && strcmp(word, "-1") != 0) *(int *)target = 1;
    }
    return QUERN_OK;
}

/* The file is always mapped, so there are two modes, and each gets one row. NULL is --mlock. */
static QuernStatus add_load_modes(void *target, const char *text, QuernError *err) {
    Axis *axis = target;
    json_auto_t *words = json_array();
    TRY(list_add_words(words, text ? text : "mlock", LOAD_MODES, err));
    for (size_t i = 0; i < json_array_size(words); i++) {
        const bool locks = strstr(json_string_value(json_array_get(words, i)), "mlock");
        const char *mode = locks ? LOCKED : MAPPED;
        if (!list_has(axis->values, mode)) TRY(axis_add(axis, mode, err));
    }
    return QUERN_OK;
}

static QuernStatus add_switches(void *axis, const char *text, QuernError *err) {
    json_auto_t *words = json_array();
    TRY(list_add_words(words, text, CHOICES("off", "on"), err));
    for (size_t i = 0; i < json_array_size(words); i++)
        TRY(axis_add(axis, strcmp(json_string_value(json_array_get(words, i)), "on") ? "0" : "1",
                     err));
    return QUERN_OK;
}

static QuernStatus add_gpu_layers(void *axis, const char *text, QuernError *err) {
    json_auto_t *words = json_array();
    TRY(list_add_words(words, text, NULL, err));
    for (size_t i = 0; i < json_array_size(words); i++) {
        const char *word = json_string_value(json_array_get(words, i));
        TRY(axis_add(axis, !strcmp(word, "all") || !strcmp(word, "auto") ? "-1" : word, err));
    }
    return QUERN_OK;
}

typedef QuernStatus CpuParser(CpuSet *set, const char *text, QuernError *err);

static QuernStatus add_cpus(Axis *axis, const char *text, CpuParser *parse, QuernError *err) {
    json_auto_t *words = json_array();
    TRY(list_add_words(words, text, NULL, err));
    for (size_t i = 0; i < json_array_size(words); i++) {
        CpuSet set = {0};
        char written[CPU_MASK_SIZE];
        TRY(parse(&set, json_string_value(json_array_get(words, i)), err));
        qn_write_cpu_mask(written, &set);
        TRY(axis_add(axis, written, err));
    }
    return QUERN_OK;
}

static QuernStatus add_masks(void *axis, const char *text, QuernError *err) {
    return add_cpus(axis, text, qn_add_cpu_mask, err);
}

static QuernStatus add_ranges(void *axis, const char *text, QuernError *err) {
    return add_cpus(axis, text, qn_add_cpu_list, err);
}

const Option sweep_options[] = {
    {.heading = "Models"},
    {.names = "-m --model",
     .value = "PATHS",
     OPT_CALL(axis_add_paths, &paths),
     .complete = COMPLETE_GGUF,
     .help = "GGUF files or checkpoint folders"},
    {.names = "-hf -hfr --hf-repo",
     LIST_OF(repos),
     .help = "models on the hub, each as REPO[:TYPE]"},
    {.names = "-hff --hf-file",
     LIST_OF(repo_files),
     .help = "files to take in the place of types: one for each repository, or several of one"},
    {.names = "--shape",
     LIST_OF(shapes),
     .choices = qn_shape_names,
     .help = "known shapes, run with random weights and no file"},
    {.names = "--type", LIST_OF(presets), .initial = "Q4_K_M", .help = "presets for those shapes"},

    {.heading = "Settings"},
    {.names = "-t --threads",
     LIST_OF(threads),
     .help = "threads; by default, the performance cores"},
    {.names = "-C --cpu-mask",
     .value = "LIST",
     OPT_CALL(add_masks, &mask),
     .help = "hexadecimal masks of the CPUs that threads may use"},
    {.names = "-Cr --cpu-range",
     .value = "LIST",
     OPT_CALL(add_ranges, &mask),
     .help = "more masks, each as LO-HI"},
    {.names = "--cpu-strict", LIST_OF(strict), .help = "1 pins each thread to one CPU of the mask"},
    {.names = "--numa", LIST_OF(numa), .choices = qn_numa_names, .help = NUMA_HELP},
    {.names = "-tb --threads-batch",
     LIST_OF(batch_threads),
     .help = "threads for prompts and batches; by default -t if given, or else all physical cores"},
    {.names = "-Cb --cpu-mask-batch",
     .value = "LIST",
     OPT_CALL(add_masks, &batch_mask),
     .help = "masks for prompts and batches, if not those of -C"},
    {.names = "-Crb --cpu-range-batch",
     .value = "LIST",
     OPT_CALL(add_ranges, &batch_mask),
     .help = "more such masks, each as LO-HI"},
    {.names = "--cpu-strict-batch",
     LIST_OF(batch_strict),
     .help = "--cpu-strict for prompts and batches"},
    {.names = "-b --batch-size", LIST_OF(batch), .initial = "2048", .help = "tokens in a batch"},
    {.names = "-ub --ubatch-size", LIST_OF(ubatch), .initial = "512", .help = "rows in a pass"},
    {.names = "-ctk --cache-type-k",
     LIST_OF(type_k),
     .initial = "f16",
     .choices = cache_type_names,
     .help = "types of the cached keys"},
    {.names = "-ctv --cache-type-v",
     LIST_OF(type_v),
     .initial = "f16",
     .choices = cache_type_names,
     .help = "types of the cached values"},
    {.names = "--bf16-inputs",
     .value = "LIST",
     OPT_CALL(add_switches, &bf16_inputs),
     .choices = CHOICES("off", "on"),
     .initial = "off",
     .help = "whether the inputs of BF16 weights are rounded to BF16"},
    {.names = "--isa",
     LIST_OF(isa),
     .choices = isa_names,
     .help = "instruction sets, if not the best that the CPU has"},
    {.names = "-dev --device",
     LIST_OF(devices),
     .initial = "auto",
     .help = "devices to run on; auto takes a discrete GPU that passes its self-test"},
    {.names = "-ngl --n-gpu-layers --gpu-layers",
     .value = "LIST",
     OPT_CALL(add_gpu_layers, &gpu_layers),
     .initial = "-1",
     .help = "layers on the GPU, if there is one: a number, or all (also auto and -1)"},
    {.names = "-fa --flash-attn",
     .value = "[LIST]",
     OPT_CALL(take_flash, &flash_attention),
     .bare = "on",
     .choices = CHOICES("on", "off", "auto"),
     .help = "only recorded, as one row, since attention is always fused"},
    {.names = "-lm --load-mode",
     .value = "LIST",
     OPT_CALL(add_load_modes, &load_modes),
     .choices = LOAD_MODES,
     .help = "whether the weights are locked in memory; the file is mapped in every mode"},
    {.names = "--mlock", OPT_CALL(add_load_modes, &load_modes), .help = "-lm mlock"},
    {.group = priority_options},
    {.names = "-c --ctx-size",
     .value = "N",
     OPT_INT(&settings.context, 0, INT32_MAX),
     .initial = "0",
     .help = "tokens in the context; 0 gives each row what it needs"},
    {.names = "--delay",
     .value = "SECONDS",
     OPT_INT(&settings.delay, 0, 86400),
     .initial = "0",
     .help = "let the machine cool before each row"},
    {.names = "--no-warmup", OPT_SET(&settings.no_warmup), .help = "skip the untimed first pass"},
    /* For their flags that the rows above leave. */
    {.group = model_options},
    {.group = device_options},
    {.group = adapter_options},
    {0},
};

const Option output_options[] = {
    {.heading = "Output"},
    {.names = "-o --output --output-format",
     .value = "FORMAT",
     OPT_INDEX(&settings.format, format_names),
     .initial = "md",
     .help = "the format of standard output"},
    {.names = "-oe --output-err",
     .value = "FORMAT",
     OPT_INDEX(&settings.error_format, format_names),
     .initial = "none",
     .help = "a second format, for standard error"},
    {.names = "--extra-fields",
     OPT_SET(&settings.extra_fields),
     .help = "add quern's own fields to SQL, and columns for memory to Markdown"},
    {.names = "--plot",
     .value = "FILE.svg",
     OPT_STRING(&settings.plot),
     .complete = COMPLETE_FILE,
     .help = "draw the sweep, with error bars"},
    {.names = "--progress", OPT_SET(&settings.progress), .help = "name each run on standard error"},
    {0},
};

static const char *word_at(Axis *axis, size_t i) {
    return json_string_value(json_array_get(axis_values(axis), i));
}

static Row *add_model(json_t *models, const char *name) {
    Row *model = json_object();
    row_set_text(model, "model_filename", name);
    json_array_append_new(models, model);
    return model;
}

static QuernStatus add_shapes(json_t *models, QuernError *err) {
    if (presets.values && !shapes.values)
        return FAIL(err, QUERN_ERR_ARGUMENT, "--type: needs --shape");
    for (size_t s = 0; word_at(&shapes, s); s++) {
        for (size_t p = 0; word_at(&presets, p); p++) {
            const Preset *preset = qn_preset_named(word_at(&presets, p));
            if (!preset)
                return FAIL(err, QUERN_ERR_ARGUMENT, "--type: '%s' is not a preset",
                            word_at(&presets, p));
            char name[128];
            snprintf(name, sizeof(name), "%s:%s", word_at(&shapes, s), preset->name);
            Row *model = add_model(models, name);
            row_set_text(model, "shape", word_at(&shapes, s));
            row_set_text(model, "preset", preset->name);
        }
    }
    return QUERN_OK;
}

/* llama.cpp once downloaded to the path of -m, so scripts give the name of -hff there too. */
static void add_paths(json_t *models) {
    for (size_t i = 0; word_at(&paths, i); i++) {
        const char *path = word_at(&paths, i);
        if (list_has(repo_files.values, path) && access(path, F_OK))
            report_warning("-m %s: ignored, as -hf keeps that file in the hub's cache", path);
        else
            add_model(models, path);
    }
}

static QuernStatus add_repos(json_t *models, QuernError *err) {
    const size_t n_repos = json_array_size(repos.values);
    const size_t n_files = json_array_size(repo_files.values);
    if (n_files && n_repos != 1 && n_repos != n_files)
        return FAIL(err, QUERN_ERR_ARGUMENT, "-hff: needs one repository, or one for each file");
    for (size_t i = 0; i < MAX(n_repos, n_files); i++) {
        const char *repo = word_at(&repos, MIN(i, n_repos - 1));
        Row *model = add_model(models, repo);
        row_set_text(model, "repo", repo);
        if (n_files) row_set_text(model, "repo_file", word_at(&repo_files, i));
    }
    return QUERN_OK;
}

static void add_towers(json_t *models) {
    for (size_t i = 0; i < json_array_size(settings.towers); i++) {
        const char *path = json_string_value(json_array_get(settings.towers, i));
        Row *model = add_model(models, path);
        row_set_text(model, "mmproj_filename", path);
        json_object_set_new(model, "lacks_text", json_true());
    }
}

/* A sweep runs the types that it can, but with none it has nothing to run. */
static QuernStatus check_cache_types(Axis *axis, const char *flag, QuernError *err) {
    for (const char *const *name = cache_type_names; *name; name++)
        if (list_has(axis_values(axis), *name)) return QUERN_OK;
    return check_cache_type(flag, word_at(axis, 0), err);
}

QuernStatus check_cache_type(const char *flag, const char *name, QuernError *err) {
    int32_t index;
    if (!parse_choice(name, cache_type_names, &index, NULL)) return QUERN_OK;
    return FAIL(err, QUERN_ERR_UNSUPPORTED, "%s %s: not supported", flag, name);
}

static QuernStatus settle_formats(QuernError *err) {
    if (cli.json && option_given("-o") && settings.format != FORMAT_JSON)
        return FAIL(err, QUERN_ERR_ARGUMENT, "--json: conflicts with -o %s",
                    format_names[settings.format]);
    if (cli.json) settings.format = FORMAT_JSON;
    if (settings.plot && !strcmp(settings.plot, "-") && settings.format != FORMAT_NONE)
        return FAIL(err, QUERN_ERR_ARGUMENT,
                    "--plot -: needs standard output to itself; add -o none");
    return QUERN_OK;
}

QuernCpus row_cpus(const Row *row) {
    return (QuernCpus){row_text(row, mask.field), row_is_true(row, strict.field),
                       row_text(row, numa.field)};
}

QuernCpus row_batch_cpus(const Row *row) {
    QuernCpus cpus = row_cpus(row);
    if (row_text(row, batch_mask.field)) cpus.mask = row_text(row, batch_mask.field);
    if (json_object_get(row, batch_strict.field))
        cpus.strict = row_is_true(row, batch_strict.field);
    return cpus;
}

/* 0 and -1 ask for the default, as in the other tools, and a row records what that came to. */
static QuernStatus settle_threads(Row *row, QuernError *err) {
    row_make_boolean(row, strict.field);
    row_make_boolean(row, batch_strict.field);
    const int n = MAX(row_int(row, threads.field), 0);
    const int n_batch = batch_threads.values ? MAX(row_int(row, batch_threads.field), 0) : n;
    Affinity for_one, for_batch;
    TRY(qn_affinity_init(&for_one, n, PERFORMANCE_CORES, row_cpus(row), err));
    TRY(qn_affinity_init(&for_batch, n_batch, ALL_CORES, row_batch_cpus(row), err));
    row_set_int(row, threads.field, for_one.threads);
    if (batch_threads.values || for_batch.threads != for_one.threads)
        row_set_int(row, batch_threads.field, for_batch.threads);
    /* Tables and plots show it only where it does not just follow -t. */
    if (batch_threads.values) row_set_int(row, "own_batch_threads", for_batch.threads);
    return QUERN_OK;
}

bool rows_share_threads(const Row *a, const Row *b) {
    const Axis *const axes[] = {&numa,       &mask,         &strict,       &threads,
                                &batch_mask, &batch_strict, &batch_threads};
    for (size_t i = 0; i < COUNT(axes); i++)
        if (!rows_same(a, b, axes[i]->field)) return false;
    return true;
}

QuernStatus settings_plan(json_t *rows, QuernError *err) {
    TRY(settle_formats(err));
    TRY(check_cache_types(&type_k, "-ctk", err));
    TRY(check_cache_types(&type_v, "-ctv", err));
    json_t *models = new_list();
    add_paths(models);
    TRY(add_shapes(models, err));
    TRY(add_repos(models, err));
    const bool lacks_text = !json_array_size(models);
    if (lacks_text) add_towers(models);
    if (!json_array_size(models))
        return FAIL(err, QUERN_ERR_ARGUMENT, "no model: give -m, -hf or --shape");

    json_array_append_new(rows, json_pack("{ss ss++ si}", "build_commit", BENCH_COMMIT, "program",
                                          "quern", " ", quern_version(), "build_number", 0));
    row_set_int(json_array_get(rows, 0), "flash_attn", flash_attention);
    TRY(sweep_cross(rows, NULL, models, err));
    if (settings.towers && !lacks_text)
        TRY(sweep_cross(rows, "mmproj_filename", settings.towers, err));
    Axis *const axes[] = {&devices, &isa,        &gpu_layers,   &load_modes,   &batch, &ubatch,
                          &type_k,  &type_v,     &bf16_inputs,  &numa,         &mask,  &strict,
                          &threads, &batch_mask, &batch_strict, &batch_threads};
    for (size_t i = 0; i < COUNT(axes); i++)
        if (axis_values(axes[i])) TRY(sweep_cross(rows, axes[i]->field, axes[i]->values, err));
    for (size_t i = 0; i < json_array_size(rows); i++) {
        row_make_boolean(json_array_get(rows, i), bf16_inputs.field);
        TRY(settle_threads(json_array_get(rows, i), err));
    }
    return QUERN_OK;
}
