#include "layouts.h"

#include "markdown.h"

#define TEXT(field)                                                                                \
    { .name = #field, .kind = FIELD_TEXT }
#define INT(field)                                                                                 \
    { .name = #field, .kind = FIELD_INT }
#define REAL(field)                                                                                \
    { .name = #field, .kind = FIELD_REAL }
#define LIST(field)                                                                                \
    { .name = #field, .kind = FIELD_LIST }
/* A setting that quern lacks has the value that llama-bench gives it by default. */
#define FIXED(field, type, value)                                                                  \
    { .name = #field, .kind = FIELD_##type, .fixed = #value }
#define OPTIONAL(field, type)                                                                      \
    { .name = #field, .kind = FIELD_##type, .optional = true }
#define PLACING_FIELDS                                                                             \
    OPTIONAL(numa, TEXT), OPTIONAL(cpu_mask_batch, TEXT), OPTIONAL(cpu_strict_batch, BOOL)
#define RARE_FIELDS                                                                                \
    OPTIONAL(n_threads_batch, INT), OPTIONAL(cpu_mask, TEXT), OPTIONAL(cpu_strict, BOOL),          \
        PLACING_FIELDS, OPTIONAL(bf16_inputs, BOOL), OPTIONAL(load_mode, TEXT)
#define CEILING_FIELDS                                                                             \
    REAL(bytes_per_token), REAL(macs_per_token), REAL(limit_bytes_per_second),                     \
        REAL(limit_int8_macs_per_second), REAL(limit_f32_macs_per_second), REAL(ceiling_ts),       \
        REAL(ceiling_share), TEXT(ceiling_bound)

static const SheetField bench_fields[] = {
    TEXT(build_commit),
    INT(build_number),
    FIXED(cpu_info, TEXT, ""),
    FIXED(gpu_info, TEXT, ""),
    FIXED(backends, TEXT, ""),
    TEXT(model_filename),
    TEXT(model_type),
    INT(model_size),
    INT(model_n_params),
    INT(n_batch),
    INT(n_ubatch),
    INT(n_threads),
    FIXED(cpu_mask, TEXT, "0x0"),
    FIXED(cpu_strict, BOOL, false),
    FIXED(poll, INT, 50),
    TEXT(type_k),
    TEXT(type_v),
    INT(n_gpu_layers),
    FIXED(n_cpu_moe, INT, 0),
    FIXED(split_mode, TEXT, "layer"),
    FIXED(main_gpu, INT, 0),
    FIXED(no_kv_offload, BOOL, false),
    INT(flash_attn),
    TEXT(devices),
    FIXED(tensor_split, TEXT, "0.00"),
    FIXED(tensor_buft_overrides, TEXT, "none"),
    FIXED(load_mode, TEXT, "mmap"),
    FIXED(embeddings, BOOL, false),
    FIXED(no_op_offload, INT, 0),
    FIXED(no_host, BOOL, false),
    FIXED(fit_target, INT, 0),
    FIXED(fit_min_ctx, INT, 0),
    INT(n_prompt),
    INT(n_gen),
    INT(n_depth),
    TEXT(test_time),
    INT(avg_ns),
    INT(stddev_ns),
    REAL(avg_ts),
    REAL(stddev_ts),
    LIST(samples_ns),
    LIST(samples_ts),

    TEXT(program),
    TEXT(isa),
    TEXT(lora),
    TEXT(error),
    INT(peak_memory),
    INT(cache_size),
    CEILING_FIELDS,
    REAL(baseline_ts),
    REAL(baseline_stddev_ts),
    REAL(ratio),
    REAL(ratio_low),
    REAL(ratio_high),
    OPTIONAL(n_threads_batch, INT),
    PLACING_FIELDS,
    OPTIONAL(bf16_inputs, BOOL),
    {0},
};

static const SheetField batched_fields[] = {
    INT(n_kv_max),
    INT(n_batch),
    INT(n_ubatch),
    INT(flash_attn),
    INT(is_pp_shared),
    INT(n_gpu_layers),
    INT(n_threads),
    INT(n_threads_batch),
    INT(pp),
    INT(tg),
    INT(pl),
    INT(n_kv),
    REAL(t_pp),
    REAL(speed_pp),
    REAL(t_tg),
    REAL(speed_tg),
    REAL(t),
    REAL(speed),

    REAL(stddev_speed_pp),
    REAL(stddev_speed_tg),
    REAL(step_p50_ms),
    REAL(step_p99_ms),
    LIST(samples_t_pp),
    LIST(samples_t_tg),
    TEXT(build_commit),
    TEXT(cpu_info),
    TEXT(backends),
    TEXT(devices),
    TEXT(model_filename),
    TEXT(model_type),
    INT(model_size),
    INT(model_n_params),
    TEXT(type_k),
    TEXT(type_v),
    TEXT(test_time),
    TEXT(program),
    TEXT(isa),
    TEXT(lora),
    TEXT(error),
    INT(peak_memory),
    INT(cache_size),
    OPTIONAL(cpu_mask, TEXT),
    OPTIONAL(cpu_strict, BOOL),
    PLACING_FIELDS,
    OPTIONAL(bf16_inputs, BOOL),
    OPTIONAL(load_mode, TEXT),
    OPTIONAL(is_tg_separate, INT),
    OPTIONAL(overrides, TEXT),
    {0},
};

static const SheetField speculation_fields[] = {
    TEXT(build_commit),   TEXT(program),
    TEXT(cpu_info),       TEXT(backends),
    TEXT(devices),        TEXT(isa),
    TEXT(lora),           TEXT(model_filename),
    TEXT(model_type),     INT(model_size),
    INT(model_n_params),  INT(n_batch),
    INT(n_ubatch),        INT(n_threads),
    TEXT(type_k),         TEXT(type_v),
    INT(n_gpu_layers),    TEXT(drafter),
    TEXT(draft_filename), INT(draft_min),
    INT(draft_max),       REAL(temperature),
    INT(n_gen),           TEXT(test_time),
    INT(n_prompts),       INT(n_looping),
    INT(n_tokens),        INT(n_drafted),
    INT(n_accept),        REAL(plain_ts),
    REAL(avg_ts),         REAL(stddev_ts),
    REAL(speedup),        REAL(worst_speedup),
    LIST(samples_ts),     TEXT(error),
    RARE_FIELDS,          {0},
};

static const SheetField picture_fields[] = {
    TEXT(build_commit),
    TEXT(program),
    TEXT(cpu_info),
    TEXT(gpu_info),
    TEXT(backends),
    TEXT(devices),
    TEXT(isa),
    TEXT(model_filename),
    TEXT(model_type),
    TEXT(mmproj_filename),
    TEXT(mmproj_type),
    INT(mmproj_size),
    INT(n_threads),
    INT(n_gpu_layers),
    INT(n_batch),
    INT(n_ubatch),
    TEXT(type_k),
    TEXT(type_v),
    TEXT(lora),
    INT(image_width),
    INT(image_height),
    INT(image_max_tokens),
    INT(n_tiles),
    INT(tile_width),
    INT(tile_height),
    INT(n_tokens),
    TEXT(test_time),
    INT(avg_ns),
    INT(stddev_ns),
    REAL(avg_ts),
    REAL(stddev_ts),
    REAL(tile_ms),
    REAL(cut_ms),
    REAL(prefill_ms),
    REAL(first_token_ms),
    LIST(samples_ns),
    LIST(samples_ts),
    TEXT(error),
    INT(peak_memory),
    INT(cache_size),
    CEILING_FIELDS,
    RARE_FIELDS,
    {0},
};

static void params_cell(char *text, const Row *row, const char *field) {
    const double n = row_real(row, field);
    snprintf(text, CELL_SIZE, "%.2f %c", n < 1e9 ? n / 1e6 : n / 1e9, n < 1e9 ? 'M' : 'B');
}

void test_cell(char *text, const Row *row, const char *field) {
    (void)field;
    const int prompt = row_int(row, "n_prompt"), gen = row_int(row, "n_gen");
    if (prompt) text += sprintf(text, "pp%d%s", prompt, gen ? "+" : "");
    if (gen) text += sprintf(text, "tg%d", gen);
    if (row_int(row, "n_depth")) sprintf(text, " @ d%d", row_int(row, "n_depth"));
}

void picture_cell(char *text, const Row *row, const char *field) {
    (void)field;
    snprintf(text, CELL_SIZE, "%dx%d", row_int(row, "image_width"), row_int(row, "image_height"));
}

static void speed_cell(char *text, const Row *row, const char *field) {
    snprintf(text, CELL_SIZE, "%.2f ± %.2f", row_real(row, field), row_real(row, "stddev_ts"));
}

static void limit_cell(char *text, const Row *row, const char *field) {
    const bool memory = *row_text(row, field) == 'm';
    const double ceiling = row_real(row, "ceiling_ts");
    const double per_token = row_real(row, memory ? "bytes_per_token" : "macs_per_token");
    const double rate = memory ? row_real(row, "limit_bytes_per_second") : ceiling * per_token;
    snprintf(text, CELL_SIZE, "%.1f %s", rate / 1e9, memory ? "GB/s" : "GMAC/s");
}

static void percent_cell(char *text, const Row *row, const char *field) {
    snprintf(text, CELL_SIZE, "%.1f%%", 100 * row_real(row, field));
}

static void accepted_cell(char *text, const Row *row, const char *field) {
    snprintf(text, CELL_SIZE, "%d of %d", row_int(row, field), row_int(row, "n_drafted"));
}

static void interval_cell(char *text, const Row *row, const char *field) {
    snprintf(text, CELL_SIZE, "%.3f to %.3f", row_real(row, field), row_real(row, "ratio_high"));
}

#define COLUMN(heading, size, name, when, ...)                                                     \
    { .title = heading, .width = size, .field = #name, .shown = SHOWN_##when, __VA_ARGS__ }

#define PLACING_COLUMNS(when)                                                                      \
    COLUMN("cpu_mask", -10, cpu_mask, when, .usual = "\"0x0\""),                                   \
        COLUMN("cpu_strict", 10, cpu_strict, when, .usual = "false"),                              \
        COLUMN("numa", -10, numa, when, .usual = "null"),                                          \
        COLUMN("mask_batch", -10, cpu_mask_batch, when, .usual = "null"),                          \
        COLUMN("strict_batch", 12, cpu_strict_batch, when, .usual = "null")

#define SWEPT_COLUMNS                                                                              \
    COLUMN("threads_batch", 13, own_batch_threads, IF_SWEPT, ), PLACING_COLUMNS(IF_SWEPT),         \
        COLUMN("n_batch", 7, n_batch, IF_SWEPT, ), COLUMN("n_ubatch", 8, n_ubatch, IF_SWEPT, ),    \
        COLUMN("type_k", 6, type_k, IF_SWEPT, ), COLUMN("type_v", 6, type_v, IF_SWEPT, ),          \
        COLUMN("bf16_inputs", 11, bf16_inputs, IF_SWEPT, ),                                        \
        COLUMN("lm", -10, load_mode, IF_SWEPT, )

#define CEILING_COLUMNS                                                                            \
    COLUMN("limit", 14, ceiling_bound, IF_LIMITS, .cell = limit_cell),                             \
        COLUMN("ceiling t/s", 11, ceiling_ts, IF_LIMITS, .decimals = 2),                           \
        COLUMN("share", 6, ceiling_share, IF_LIMITS, .cell = percent_cell)

static const Column bench_columns[] = {
    COLUMN("model", -30, model_type, ALWAYS, ),
    COLUMN("size", 10, model_size, ALWAYS, .cell = size_cell),
    COLUMN("params", 10, model_n_params, ALWAYS, .cell = params_cell),
    COLUMN("backend", -10, backends, ALWAYS, ),
    COLUMN("ngl", 3, n_gpu_layers, IF_SWEPT, ),
    COLUMN("threads", 7, n_threads, ALWAYS, ),
    COLUMN("threads_batch", 13, n_threads_batch, IF_SET, .usual = "null"),
    PLACING_COLUMNS(IF_SET),
    COLUMN("n_batch", 7, n_batch, IF_SET, .usual = "2048"),
    COLUMN("n_ubatch", 8, n_ubatch, IF_SET, .usual = "512"),
    COLUMN("type_k", 6, type_k, IF_SET, .usual = "\"f16\""),
    COLUMN("type_v", 6, type_v, IF_SET, .usual = "\"f16\""),
    COLUMN("bf16_inputs", 11, bf16_inputs, IF_SET, .usual = "null"),
    COLUMN("fa", 3, flash_attn, IF_SET, .usual = "-1"),
    COLUMN("lm", -10, load_mode, IF_SET, .usual = "\"mmap\""),
    COLUMN("embd", 4, embeddings, IF_SET, .usual = "false"),
    COLUMN("dev", -12, devices, IF_SET, .usual = "\"auto\""),
    COLUMN("isa", -6, isa, IF_SET, .usual = "null"),
    COLUMN("test", 15, n_prompt, ALWAYS, .cell = test_cell),
    COLUMN("t/s", 20, avg_ts, ON_ERROR, .cell = speed_cell),
    COLUMN("peak memory", 11, peak_memory, IF_EXTRA, .cell = size_cell),
    COLUMN("cache", 11, cache_size, IF_EXTRA, .cell = size_cell),
    CEILING_COLUMNS,
    COLUMN("baseline t/s", 12, baseline_ts, IF_BASELINE, .decimals = 2),
    COLUMN("ratio", 6, ratio, IF_BASELINE, .decimals = 3),
    COLUMN("95% interval", 14, ratio_low, IF_BASELINE, .cell = interval_cell),
    COLUMN("file", -30, model_filename, IF_SWEPT, ),
    {0},
};

static const Column batched_columns[] = {
    COLUMN("PP", 5, pp, ALWAYS, ),
    COLUMN("TG", 6, tg, ALWAYS, ),
    COLUMN("B", 4, pl, ALWAYS, ),
    COLUMN("N_KV", 6, n_kv, ALWAYS, ),
    COLUMN("T_PP s", 8, t_pp, ALWAYS, .decimals = 3),
    COLUMN("S_PP t/s", 8, speed_pp, ALWAYS, .decimals = 2),
    COLUMN("T_TG s", 8, t_tg, ALWAYS, .decimals = 3),
    COLUMN("S_TG t/s", 8, speed_tg, ALWAYS, .decimals = 2),
    COLUMN("T s", 8, t, ALWAYS, .decimals = 3),
    COLUMN("S t/s", 8, speed, ON_ERROR, .decimals = 2),
    COLUMN("P50 ms", 8, step_p50_ms, ALWAYS, .decimals = 2),
    COLUMN("P99 ms", 8, step_p99_ms, ALWAYS, .decimals = 2),
    COLUMN("threads", 7, n_threads, IF_SWEPT, ),
    SWEPT_COLUMNS,
    COLUMN("ngl", 3, n_gpu_layers, IF_SWEPT, ),
    COLUMN("dev", -8, devices, IF_SWEPT, ),
    COLUMN("isa", -6, isa, IF_SWEPT, ),
    COLUMN("peak memory", 11, peak_memory, IF_EXTRA, .cell = size_cell),
    COLUMN("cache", 11, cache_size, IF_EXTRA, .cell = size_cell),
    COLUMN("file", -30, model_filename, IF_SWEPT, ),
    {0},
};

static const Column speculation_columns[] = {
    COLUMN("model", -30, model_type, ALWAYS, ),
    COLUMN("threads", 7, n_threads, ALWAYS, ),
    SWEPT_COLUMNS,
    COLUMN("dev", -8, devices, IF_SWEPT, ),
    COLUMN("isa", -6, isa, IF_SWEPT, ),
    COLUMN("drafter", -7, drafter, ALWAYS, ),
    COLUMN("min", 3, draft_min, IF_SET, .usual = "0"),
    COLUMN("max", 3, draft_max, IF_SET, .usual = "15"),
    COLUMN("n_gen", 5, n_gen, ALWAYS, ),
    COLUMN("prompts", 7, n_prompts, ALWAYS, ),
    COLUMN("looping", 7, n_looping, ALWAYS, ),
    COLUMN("accepted", 14, n_accept, ALWAYS, .cell = accepted_cell),
    COLUMN("plain t/s", 9, plain_ts, ALWAYS, .decimals = 2),
    COLUMN("t/s", 16, avg_ts, ON_ERROR, .cell = speed_cell),
    COLUMN("speed-up", 8, speedup, ALWAYS, .decimals = 2),
    COLUMN("worst", 5, worst_speedup, ALWAYS, .decimals = 2),
    COLUMN("file", -30, model_filename, IF_SWEPT, ),
    COLUMN("draft", -30, draft_filename, IF_SWEPT, ),
    {0},
};

static const Column picture_columns[] = {
    COLUMN("tower", -28, mmproj_type, ALWAYS, ),
    COLUMN("size", 10, mmproj_size, ALWAYS, .cell = size_cell),
    COLUMN("backend", -10, backends, ALWAYS, ),
    COLUMN("threads", 7, n_threads, ALWAYS, ),
    SWEPT_COLUMNS,
    COLUMN("ngl", 3, n_gpu_layers, IF_SWEPT, ),
    COLUMN("dev", -8, devices, IF_SWEPT, ),
    COLUMN("isa", -6, isa, IF_SWEPT, ),
    COLUMN("max tokens", 10, image_max_tokens, IF_SWEPT, ),
    COLUMN("picture", 11, image_width, ALWAYS, .cell = picture_cell),
    COLUMN("tiles", 5, n_tiles, ALWAYS, ),
    COLUMN("tokens", 6, n_tokens, ALWAYS, ),
    COLUMN("t/s", 16, avg_ts, ON_ERROR, .cell = speed_cell),
    COLUMN("ms/tile", 9, tile_ms, ALWAYS, .decimals = 2),
    COLUMN("first token ms", 14, first_token_ms, ALWAYS, .decimals = 2),
    COLUMN("peak memory", 11, peak_memory, IF_EXTRA, .cell = size_cell),
    CEILING_COLUMNS,
    COLUMN("file", -30, model_filename, IF_SWEPT, ),
    COLUMN("mmproj", -30, mmproj_filename, IF_SWEPT, ),
    {0},
};

const Layout bench_layout = {.sql_table = "llama_bench",
                             .fields = bench_fields,
                             .first_extra = "program",
                             .columns = bench_columns};

const Layout batched_layout = {.sql_table = "llama_batched_bench",
                               .fields = batched_fields,
                               .first_extra = "", /* no older table limits this one */
                               .columns = batched_columns,
                               .tight = true};

const Layout speculation_layout = {.sql_table = "quern_speculation",
                                   .fields = speculation_fields,
                                   .first_extra = "",
                                   .columns = speculation_columns};

const Layout picture_layout = {.sql_table = "quern_pictures",
                               .fields = picture_fields,
                               .first_extra = "",
                               .columns = picture_columns};

/* Of two numbers with as many values, the earlier becomes the x axis. */
const Dimension plot_dimensions[] = {
    {"origin", "", "", NULL, false},
    {"model_filename", "", "", NULL, true},
    {"mmproj_filename", "", "", NULL, false},
    {"picture", "", "", NULL, true},
    {"max_tiles", "", " tiles", "most tiles", false},
    {"image_max_tokens", "max ", "", "most tokens for a picture", false},
    {"drafter", "", "", NULL, true},
    {"draft_filename", "", "", NULL, false},
    {"draft_max", "max ", "", "most tokens in a draft", false},
    {"draft_min", "min ", "", "fewest tokens in a draft", false},
    {"pl", "", " sequences", "sequences", true},
    {"n_depth", "depth ", "", "tokens already in the context", true},
    {"n_prompt", "pp", "", "prompt tokens", true},
    {"pp", "pp", "", "prompt tokens", true},
    {"n_gen", "tg", "", "generated tokens", true},
    {"tg", "tg", "", "generated tokens", true},
    {"n_threads", "", " threads", "threads", true},
    {"own_batch_threads", "", " batch threads", "threads for batches", false},
    {"numa", "", "", NULL, false},
    {"cpu_mask", "mask ", "", NULL, false},
    {"cpu_strict", "strict ", "", NULL, false},
    {"cpu_mask_batch", "batch mask ", "", NULL, false},
    {"cpu_strict_batch", "batch strict ", "", NULL, false},
    {"n_ubatch", "ubatch ", "", "rows per pass", false},
    {"n_batch", "batch ", "", "tokens per batch", false},
    {"n_gpu_layers", "ngl ", "", NULL, false},
    {"load_mode", "", "", NULL, false},
    {"type_k", "keys ", "", NULL, false},
    {"type_v", "values ", "", NULL, false},
    {"bf16_inputs", "BF16 inputs ", "", NULL, false},
    {"devices", "", "", NULL, false},
    {"isa", "", "", NULL, false},
    {0},
};
