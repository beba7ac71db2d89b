/* llama.cpp's LLAMA_ARG_* variables. Each stands for a flag that the command line left out. */
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

#include "cli/table.h"

#define PREFIX "LLAMA_ARG_"

extern char **environ;

/* A tool reads the variables that the one it replaces does. Many of llama.cpp's read none. */
enum { MODEL = 1, ENGINE = 2, TEXT = 4, DRAFT = 8, POOLING = 16, SERVER = 32 };

static const struct {
    const char *name;
    unsigned topics;
} tools[] = {
    {"batched-bench", MODEL | ENGINE},
    {"embed", MODEL | ENGINE | POOLING},
    {"generate", MODEL | ENGINE | TEXT},
    {"imatrix", MODEL | ENGINE},
    {"perplexity", MODEL | ENGINE},
    {"server", MODEL | ENGINE | TEXT | DRAFT | POOLING | SERVER},
    {"speculative", MODEL | ENGINE | TEXT | DRAFT},
    {"tokenize", MODEL},
};

/* Which of a variable's flags change results or access, so that a tool that lacks them refuses. */
enum { ON_MATTERS = 1, OFF_MATTERS = 2, MATTERS = ON_MATTERS | OFF_MATTERS };

// NOLINTNEXTLINE(clang-analyzer-optin.performance.Padding): the rows below need this order
typedef struct Variable {
    const char *name; /* after the prefix */
    unsigned topic;
    const char *flag; /* NULL if no tool has it */
    const char *off;  /* set for a switch: the flag that "false" stands for, or "" */
    unsigned matters;
    const char *neutral;     /* a value that asks for nothing */
    const char *excluded[4]; /* flags that it gives way to, as it does to its own */
} Variable;

#define NOT_CHAT "--no-conversation", "--prompt-ids"
#define HF_DRAFT "--hf-repo-draft"

/* Compose files often pass on a name that is empty, which llama.cpp takes for none. That of the key
 * file must stay an error. */
static const Variable variables[] = {
    {"MODEL", MODEL, "--model", .neutral = "", .excluded = {"--hf-repo"}},
    {"HF_REPO", MODEL, "--hf-repo", .neutral = "", .excluded = {"--model"}},
    {"HF_FILE", MODEL, "--hf-file", .matters = MATTERS, .neutral = "",
     .excluded = {"--model", "--hf-repo"}},
    {"MODEL_URL", MODEL, .matters = MATTERS, .neutral = "", .excluded = {"--model", "--hf-repo"}},
    {"DOCKER_REPO", MODEL, .matters = MATTERS, .neutral = "", .excluded = {"--model", "--hf-repo"}},
    {"OFFLINE", MODEL, "--offline", "", .matters = ON_MATTERS},

    {"THREADS", ENGINE, .flag = "--threads"},
    {"NUMA", ENGINE, "--numa", .neutral = ""},
    {"CTX_SIZE", ENGINE, .flag = "--ctx-size"},
    {"BATCH", ENGINE, .flag = "--batch-size"},
    {"UBATCH", ENGINE, .flag = "--ubatch-size"},
    {"N_PARALLEL", ENGINE, .flag = "--parallel"},
    {"CACHE_TYPE_K", ENGINE, .flag = "--cache-type-k"},
    {"CACHE_TYPE_V", ENGINE, .flag = "--cache-type-v"},
    {"DEVICE", ENGINE, "--device", .excluded = {"--isa"}},
    {"N_GPU_LAYERS", ENGINE, .flag = "--n-gpu-layers"},
    {"FLASH_ATTN", ENGINE, .flag = "--flash-attn"},
    {"SPLIT_MODE", ENGINE, .flag = "--split-mode"},
    {"MAIN_GPU", ENGINE, .flag = "--main-gpu"},
    {"N_CPU_MOE", ENGINE, .flag = "--n-cpu-moe"},
    {"MMAP", ENGINE, "--mmap", .off = "--no-mmap"},
    {"REPACK", ENGINE, "--repack", .off = "--no-repack"},
    {"PERF", ENGINE, "--perf", .off = "--no-perf"},
    {"ROPE_SCALING_TYPE", ENGINE, .matters = MATTERS},
    {"ROPE_SCALE", ENGINE, .matters = MATTERS},
    {"ROPE_FREQ_BASE", ENGINE, .matters = MATTERS, .neutral = "0"},
    {"ROPE_FREQ_SCALE", ENGINE, .matters = MATTERS, .neutral = "0"},
    {"YARN_ORIG_CTX", ENGINE, .matters = MATTERS, .neutral = "0"},
    {"YARN_EXT_FACTOR", ENGINE, .matters = MATTERS, .neutral = "-1"},
    {"YARN_ATTN_FACTOR", ENGINE, .matters = MATTERS, .neutral = "-1"},
    {"YARN_BETA_SLOW", ENGINE, .matters = MATTERS, .neutral = "-1"},
    {"YARN_BETA_FAST", ENGINE, .matters = MATTERS, .neutral = "-1"},

    {"N_PREDICT", TEXT, .flag = "--n-predict"},
    {"TOP_K", TEXT, .flag = "--top-k"},
    {"GRP_ATTN_N", TEXT, .matters = MATTERS, .neutral = "1"},
    {"CONTEXT_SHIFT", TEXT, "--context-shift", "--no-context-shift", .matters = ON_MATTERS},
    {"JINJA", TEXT, "--jinja", "--no-jinja", .matters = OFF_MATTERS},
    {"CHAT_TEMPLATE", TEXT, "--chat-template", .neutral = "",
     .excluded = {"--chat-template-file", NOT_CHAT}},
    {"CHAT_TEMPLATE_FILE", TEXT, "--chat-template-file", .excluded = {"--chat-template", NOT_CHAT}},
    {"CHAT_TEMPLATE_KWARGS", TEXT, "--chat-template-kwargs", .excluded = {NOT_CHAT}},
    {"REASONING", TEXT, "--reasoning", .matters = MATTERS, .neutral = "auto",
     .excluded = {"--reasoning-budget", NOT_CHAT}},
    {"THINK_BUDGET", TEXT, "--reasoning-budget", .matters = MATTERS, .neutral = "-1",
     .excluded = {"--reasoning", NOT_CHAT}},
    {"REASONING_PRESERVE", TEXT, .off = "", .matters = MATTERS, .excluded = {NOT_CHAT}},

    {"SPEC_DRAFT_MODEL", DRAFT, "--model-draft", .neutral = "", .excluded = {HF_DRAFT}},
    {"SPEC_DRAFT_HF_REPO", DRAFT, HF_DRAFT, .neutral = "", .excluded = {"--model-draft"}},
    {"SPEC_DRAFT_N_MAX", DRAFT, .flag = "--draft-max"},
    {"SPEC_DRAFT_N_MIN", DRAFT, .flag = "--draft-min"},
    {"DRAFT_MAX", DRAFT, .flag = "--draft-max"},
    {"DRAFT_MIN", DRAFT, .flag = "--draft-min"},
    {"N_GPU_LAYERS_DRAFT", DRAFT, .flag = "--gpu-layers-draft"},

    {"POOLING", POOLING, .flag = "--pooling"},

    {"HOST", SERVER, .flag = "--host"},
    {"PORT", SERVER, .flag = "--port"},
    {"API_PREFIX", SERVER, .flag = "--api-prefix"},
    {"API_KEY_FILE", SERVER, .flag = "--api-key-file"},
    {"SSL_KEY_FILE", SERVER, .matters = MATTERS, .neutral = ""},
    {"SSL_CERT_FILE", SERVER, .matters = MATTERS, .neutral = ""},
    {"CORS_ORIGINS", SERVER, .flag = "--cors-origins"},
    {"CORS_METHODS", SERVER, .matters = MATTERS},
    {"CORS_HEADERS", SERVER, .matters = MATTERS, .neutral = "*"},
    {"CORS_CREDENTIALS", SERVER, .off = "", .matters = ON_MATTERS},
    {"ALIAS", SERVER, .flag = "--alias"},
    {"TIMEOUT", SERVER, .flag = "--timeout"},
    {"SSE_PING_INTERVAL", SERVER, .flag = "--sse-ping-interval"},
    {"THREADS_HTTP", SERVER, .flag = "--threads-http"},
    {"CACHE_REUSE", SERVER, .flag = "--cache-reuse"},
    {"CACHE_PROMPT", SERVER, "--cache-prompt", .off = "--no-cache-prompt"},
    {"CONT_BATCHING", SERVER, "--cont-batching", .off = "--no-cont-batching"},
    {"KV_UNIFIED", SERVER, "--kv-unified", .off = "--no-kv-unified"},
    {"EMBEDDINGS", SERVER, "--embeddings", .off = ""},
    {"RERANKING", SERVER, "--reranking", .off = ""},
    {"ENDPOINT_METRICS", SERVER, "--metrics", .off = ""},
    {"ENDPOINT_SLOTS", SERVER, "--slots", .off = "--no-slots"},
    {"ENDPOINT_PROPS", SERVER, .off = ""},
    {"UI", SERVER, "--ui", .off = "--no-ui"},
    {"WEBUI", SERVER, "--webui", .off = "--no-webui"},
    {"THINK", SERVER, .flag = "--reasoning-format"},
    {"PREFILL_ASSISTANT", SERVER, "--prefill-assistant", .off = "--no-prefill-assistant"},
    {"SKIP_CHAT_PARSING", SERVER, .off = "", .matters = ON_MATTERS},
    {"MMPROJ", SERVER, .matters = MATTERS, .neutral = ""},
    {"MMPROJ_URL", SERVER, .matters = MATTERS, .neutral = ""},
    {"MMPROJ_AUTO", SERVER, .off = "--no-mmproj"},
    {"STATIC_PATH", SERVER, .matters = MATTERS, .neutral = ""},
    {"TOOLS", SERVER, .matters = MATTERS, .neutral = ""},
    {"AGENT", SERVER, .off = "", .matters = ON_MATTERS},
    {"MCP_SERVERS_CONFIG", SERVER, .matters = MATTERS, .neutral = ""},
    {"MCP_SERVERS_JSON", SERVER, .matters = MATTERS, .neutral = ""},
    {"MODELS_DIR", SERVER, .matters = MATTERS, .neutral = ""},
    {"MODELS_PRESET", SERVER, .matters = MATTERS, .neutral = ""},
};

/* The others only tune llama.cpp. These do so in its server alone, and no other tool names them. */
static const char *const server_tuning[] = {
    "CACHE_IDLE_SLOTS", "CACHE_RAM", "CHECKPOINT_", "CTX_CHECKPOINTS", "IMAGE_", "MMPROJ_OFFLOAD",
    "MODELS_",          "MTMD_",     "REUSE_PORT",  "SPEC_",           "TAGS",   "UI_",
};

static unsigned topics_of(const Tool *tool) {
    for (size_t i = 0; i < COUNT(tools); i++)
        if (!strcmp(tools[i].name, tool->name)) return tools[i].topics;
    return 0;
}

static Row *row_of(const Table *table, const char *flag) {
    return flag && *flag ? table_find((Table *)table, flag, strlen(flag)) : NULL;
}

static bool is_overridden(const Table *table, const Variable *v) {
    const char *const own[] = {v->flag, v->off};
    for (size_t i = 0; i < COUNT(own) + COUNT(v->excluded); i++) {
        const Row *row = row_of(table, i < COUNT(own) ? own[i] : v->excluded[i - COUNT(own)]);
        if (row && row->typed) return true;
    }
    return false;
}

static const Variable *find_variable(Text name) {
    for (const Variable *v = variables; v < variables + COUNT(variables); v++)
        if (text_equal(name, text_of(v->name))) return v;
    return NULL;
}

static QuernStatus parse_switch(const char *value, bool *on, QuernError *err) {
    static const char *const words[] = {"0",  "1",        "false",   "true", "off",
                                        "on", "disabled", "enabled", NULL};
    int32_t index;
    TRY(parse_choice(as_listed(value, words), words, &index, err));
    *on = index % 2;
    return QUERN_OK;
}

typedef struct EnvReader {
    Table *table;
    unsigned topics;
    char ignored[512], refused[512]; /* lists of names */
} EnvReader;

static void list_name(EnvReader *r, bool matters, Text name) {
    char *list = matters ? r->refused : r->ignored;
    const size_t used = strlen(list);
    snprintf(list + used, sizeof(r->ignored) - used, "%s" PREFIX "%.*s", used ? ", " : "",
             (int)name.size, name.data);
}

static void note_unknown(EnvReader *r, Text name) {
    for (size_t i = 0; i < COUNT(server_tuning) && !(r->topics & SERVER); i++)
        if (text_starts(name, text_of(server_tuning[i]))) return;
    if (r->topics & ENGINE) list_name(r, false, name);
}

/* `name` has no prefix. With NO_ before a switch's name, any value turns it off. */
static QuernStatus read_variable(EnvReader *r, Text name, const char *value, QuernError *err) {
    const Variable *v = find_variable(name);
    if (!v && text_starts(name, TEXT("NO_"))) {
        v = find_variable((Text){name.data + 3, name.size - 3});
        if (v && !v->off) v = NULL;
        value = "off";
    }
    if (!v) note_unknown(r, name);
    if (!v || !(v->topic & r->topics) || is_overridden(r->table, v)) return QUERN_OK;

    bool on = true;
    if (v->off) TRY(parse_switch(value, &on, err));
    if (v->neutral && !strcmp(value, v->neutral)) return QUERN_OK;
    const bool matters = v->matters & (on ? ON_MATTERS : OFF_MATTERS);
    if (!on && !*v->off && !matters) return QUERN_OK;

    Row *row = row_of(r->table, on ? v->flag : v->off);
    const OptionKind kind = row ? row->option->kind : KIND_REFUSED;
    if (kind != KIND_REFUSED) {
        const QuernStatus status = store_option(row, v->off ? NULL : value, err);
        if (!status) row->given = true;
        /* A flag that is only accepted fails on a value that quern lacks, which is listed below. */
        if (!status || kind != KIND_ACCEPTED) return status;
    }
    list_name(r, matters, name);
    return QUERN_OK;
}

QuernStatus read_environment(Table *table, QuernError *err) {
    EnvReader r = {table, .topics = topics_of(table->tool)};
    for (char **entry = environ; *entry && r.topics; entry++) {
        const char *equals = strchr(*entry, '=');
        if (!equals || !text_starts(text_of(*entry), TEXT(PREFIX))) continue;
        const Text name = {*entry + strlen(PREFIX), equals - *entry - strlen(PREFIX)};
        if (!read_variable(&r, name, equals + 1, err)) continue;
        Name whole;
        snprintf(whole, sizeof(whole), PREFIX "%.*s", (int)name.size, name.data);
        qn_error_prefix(err, whole);
        return QUERN_ERR_ARGUMENT;
    }
    if (*r.refused) {
        qn_error_set(err, QUERN_ERR_ARGUMENT, "%s: not supported", r.refused);
        qn_error_hint(err, "that would change results or access, so unset it to run without");
        return QUERN_ERR_ARGUMENT;
    }
    if (*r.ignored) report_warning("%s: ignored, as quern has no such setting", r.ignored);
    return QUERN_OK;
}

const char *variable_of(const Table *table, const Row *row) {
    static Name name;
    const unsigned topics = topics_of(table->tool);
    if (row->option->kind == KIND_ACCEPTED || row->option->kind == KIND_REFUSED) return NULL;
    for (const Variable *v = variables; v < variables + COUNT(variables); v++) {
        const bool is_off = row_of(table, v->off) == row;
        if (!(v->topic & topics) || (!is_off && row_of(table, v->flag) != row)) continue;
        const char *setting = is_off ? "=0" : "=1";
        snprintf(name, sizeof(name), PREFIX "%s%s", v->name, v->off ? setting : "");
        return name;
    }
    return NULL;
}
