/* Every variable of llama.cpp, and every flag that some tool's own options lack. Where a tool has a
 * name, its own row counts. */
#include <assert.h>
#include <string.h>

#include "cli/llama.h"

/* Each stands for the programs that it replaces: GENERATE for llama-completion and llama-cli. */
enum {
    BATCHED = 1 << 0,
    BENCH = 1 << 1,
    CONVERT = 1 << 2,
    EMBED = 1 << 3,
    GENERATE = 1 << 4,
    IMATRIX = 1 << 5,
    PERPLEXITY = 1 << 6,
    QUANTIZE = 1 << 7,
    SERVER = 1 << 8,
    SPECULATIVE = 1 << 9,
    TOKENIZE = 1 << 10,
    FINETUNE = 1 << 11,
    OTHER = 1 << 12,
    EVERY = 2 * OTHER - 1,
};

static const char *const tool_names[] = {"batched-bench", "bench",       "convert",    "embed",
                                         "generate",      "imatrix",     "perplexity", "quantize",
                                         "server",        "speculative", "tokenize",   "finetune"};

/* Programs that take a flag and do nothing with it. Their tools ignore the flag with the warning,
 * and the variable without, since it was set for another. */
#define IDLE(tools) ((tools) << 16)

enum {
    WRITERS = GENERATE | SPECULATIVE | SERVER,
    SCORERS = IMATRIX | PERPLEXITY,
    RUNNERS = WRITERS | SCORERS | EMBED,
    /* These share llama.cpp's parser, and its variables. */
    COMMON = RUNNERS | BATCHED | TOKENIZE | FINETUNE,
    SHARED = IDLE(COMMON),
    ENGINE = RUNNERS | BATCHED | FINETUNE | SHARED,
    SAMPLING = WRITERS | SHARED,
    DRAFTING = SPECULATIVE | SERVER | IDLE(GENERATE),
    MEDIA = GENERATE | SERVER,
};

#define OURS .class = LLAMA_OURS
#define DEFAULT .class = LLAMA_DEFAULT
#define TUNING .class = LLAMA_TUNING
#define REFUSED(text) .class = LLAMA_REFUSED, .advice = (text)

#define NOT_CHAT "--no-conversation --prompt-ids"
#define BY_HUB REFUSED("only -hf downloads models")
#define NO_MEDIA REFUSED("quern reads only text and pictures")
#define NO_TLS REFUSED("put a proxy in front for TLS")
#define NO_TOOLS REFUSED("the server runs no tools and is no proxy")
#define ONE_MODEL REFUSED("a server has one model")
#define ANY_ROUTE REFUSED("an allowed origin may use any route and header, without cookies")
#define NO_VECTORS REFUSED("the only adapters are those of --lora")
#define BY_TEMPLATE REFUSED("the template decides, and --chat-template-kwargs sets its variables")
#define OTHER_CACHES .lacking = "bf16|q4_1|q5_0|q5_1|iq4_nl"
#define CACHE_TYPES REFUSED("the cache types are f32, f16, q8_0, q4_0"), OTHER_CACHES

/* Compose files often pass on a name that is empty, which llama.cpp takes for none. That of the key
 * file must stay an error. */
#define OR_EMPTY .neutral = ""

// clang-format off
const LlamaFlag llama_flags[] = {
    /* names, values, tools, variable, class */

    /* Short names that other tools must never read as a letter with its value. */
    {"-cnv -co -hft -if -mli -no-cnv -npl -npp -ntg -oe -ofreq -pg -pps -sp -st -sys -sysf -tgs", 0,
     0, NULL, OURS},

    /* llama-bench gives its switches lists of 0 and 1. */
    {"-mmp --mmap", OPTIONAL_SWITCH, BENCH | BATCHED, NULL, TUNING, .neutral = "1"},
    {"-nkvo --no-kv-offload -nopo --no-op-offload --no-host -dio --direct-io", OPTIONAL_SWITCH,
     BENCH | BATCHED, NULL, TUNING, .neutral = "0"},
    {"-embd --embeddings", 1, BATCHED, NULL, REFUSED("quern-bench times encoders"), .neutral = "0"},

    /* Training runs on the CPU, and keeps no KV cache. */
    {"-epochs -lr -lr-min -opt -val-split -wd", 0, 0, NULL, OURS},
    {"-decay-epochs --learning-rate-decay-epochs", 1, FINETUNE, NULL,
     REFUSED("--schedule decays the rate over the whole run"), .neutral = "-1|0"},
    {"-dev --device", 1, FINETUNE, "DEVICE", TUNING, .neutral = "cpu|none"},
    {"-ngl --gpu-layers --n-gpu-layers", 1, FINETUNE, "N_GPU_LAYERS", TUNING, .neutral = "0"},
    {"--list-devices", 0, FINETUNE, NULL, REFUSED("training runs on the CPU")},
    {"--mlock", 0, FINETUNE, "MLOCK", TUNING},
    {"-ctk --cache-type-k -ctv --cache-type-v", 1, FINETUNE, NULL, TUNING, .neutral = "f32"},
    {"--lora-scaled", 1, FINETUNE, NULL, REFUSED("--lora starts from one adapter, as it is")},
    {"--control-vector --control-vector-scaled", 1, FINETUNE, NULL, NO_VECTORS},
    {"--control-vector-layer-range", 2, FINETUNE, NULL, NO_VECTORS},
    {"-p --prompt", 1, FINETUNE, NULL, REFUSED("-f - reads the data from a pipe")},
    {"-e --escape", 0, FINETUNE, NULL, REFUSED("backslashes in a file are text")},

    /* Messages */
    {"--log-file", 1, COMMON, "LOG_FILE LLAMA_LOG_FILE", OURS, OR_EMPTY},
    {"-lv --verbosity", 1, COMMON, "LOG_VERBOSITY LLAMA_LOG_VERBOSITY", OURS,
     .excluded = "--verbose --quiet"},
    {"--log-disable", 0, EVERY, NULL, DEFAULT},
    {"--log-colors", OPTIONAL_SWITCH, COMMON, "LOG_COLORS", TUNING, .neutral = "auto"},
    {"--log-prefix", 0, COMMON, "LOG_PREFIX", TUNING},
    {"--log-timestamps", 0, COMMON, "LOG_TIMESTAMPS", TUNING},
    {"--no-log-prefix --no-log-timestamps", 0, COMMON, NULL, DEFAULT},
    {"--perf", 0, ENGINE, "PERF", TUNING},
    {"--no-perf", 0, ENGINE, "NO_PERF", DEFAULT},
    {"--verbose-prompt", 0, COMMON, NULL, TUNING},
    {"--log-prompts-dir --log-format", 1, MEDIA, NULL, TUNING},
    {"-cl --cache-list", 0, COMMON, NULL, REFUSED("quern shares the cache that `hf cache ls` lists")},
    {"--license", 0, COMMON, NULL, REFUSED("quern is under the MIT licence")},

    /* The model */
    {"-m --model", 1, COMMON, "MODEL", OURS, OR_EMPTY, .excluded = "--hf-repo"},
    {"-hf -hfr --hf-repo", 1, COMMON, "HF_REPO", OURS, OR_EMPTY, .excluded = "--model"},
    {"-hff --hf-file", 1, COMMON, "HF_FILE", OURS, OR_EMPTY,
     .excluded = "--model --hf-repo"},
    {"--offline", 0, COMMON, "OFFLINE LLAMA_OFFLINE", OURS},
    {"-mu --model-url", 1, COMMON, "MODEL_URL", BY_HUB, OR_EMPTY, .excluded = "--model --hf-repo"},
    {"-dr --docker-repo", 1, COMMON, "DOCKER_REPO", BY_HUB, OR_EMPTY,
     .excluded = "--model --hf-repo"},
    {"--embd-gemma-default --fim-qwen-1.5b-default --fim-qwen-3b-default --fim-qwen-7b-default "
     "--fim-qwen-7b-spec --fim-qwen-14b-spec --fim-qwen-30b-default --gpt-oss-20b-default "
     "--gpt-oss-120b-default --vision-gemma-4b-default --vision-gemma-12b-default", 0,
     MEDIA | EMBED, NULL, REFUSED("name the model with -hf")},
    {"--check-tensors", 0, ENGINE, NULL, REFUSED("quern-gguf verify checks the tensors")},
    {"--lora --lora-scaled", 1, ENGINE, NULL, OURS},
    {"--control-vector --control-vector-scaled", 1, RUNNERS | SHARED, NULL, NO_VECTORS},
    {"--control-vector-layer-range", 2, RUNNERS | SHARED, NULL, NO_VECTORS},
    {"--override-kv", 1, ENGINE, NULL, OURS},
    {"--rope-scaling", 1, ENGINE, "ROPE_SCALING_TYPE", OURS},
    {"--rope-scale", 1, ENGINE, "ROPE_SCALE", OURS},
    {"--rope-freq-base", 1, ENGINE, "ROPE_FREQ_BASE", OURS, .neutral = "0"},
    {"--rope-freq-scale", 1, ENGINE, "ROPE_FREQ_SCALE", OURS, .neutral = "0"},
    {"--yarn-orig-ctx", 1, ENGINE, "YARN_ORIG_CTX", OURS, .neutral = "0"},
    {"--yarn-ext-factor", 1, ENGINE, "YARN_EXT_FACTOR", OURS, .neutral = "-1"},
    {"--yarn-attn-factor", 1, ENGINE, "YARN_ATTN_FACTOR", OURS, .neutral = "-1"},
    {"--yarn-beta-slow", 1, ENGINE, "YARN_BETA_SLOW", OURS, .neutral = "-1"},
    {"--yarn-beta-fast", 1, ENGINE, "YARN_BETA_FAST", OURS, .neutral = "-1"},
    {"-gan --grp-attn-n", 1, WRITERS, "GRP_ATTN_N", REFUSED("--rope-scaling extends a context"),
     .neutral = "1"},
    {"-gaw --grp-attn-w", 1, WRITERS, "GRP_ATTN_W", TUNING}, /* idle without -gan */

    /* Threads */
    {"-t --threads", 1, ENGINE, "THREADS", OURS},
    {"--numa", 1, ENGINE, "NUMA", OURS, OR_EMPTY},
    {"-tb --threads-batch -C --cpu-mask -Cr --cpu-range --cpu-strict -Cb --cpu-mask-batch -Crb "
     "--cpu-range-batch --cpu-strict-batch", 1, ENGINE, NULL, OURS},
    {"--prio", 1, ENGINE, NULL, OURS},
    {"--prio-batch", 1, ENGINE, NULL, TUNING, .neutral = "0"},
    {"--poll --poll-batch", 1, ENGINE | BENCH, NULL, TUNING},

    /* Memory and the cache */
    {"-c --ctx-size", 1, ENGINE, "CTX_SIZE", OURS},
    {"-b --batch-size", 1, ENGINE, "BATCH", OURS},
    {"-ub --ubatch-size", 1, ENGINE, "UBATCH", OURS},
    {"-np --parallel", 1, ENGINE, "N_PARALLEL", TUNING, .neutral = "1"},
    {"-ctk --cache-type-k", 1, RUNNERS | IDLE(TOKENIZE), "CACHE_TYPE_K", CACHE_TYPES},
    {"-ctv --cache-type-v", 1, RUNNERS | IDLE(TOKENIZE), "CACHE_TYPE_V", CACHE_TYPES},
    {"-ctk --cache-type-k", 1, BATCHED, "CACHE_TYPE_K", OURS}, /* a sweep runs those that it can */
    {"-ctv --cache-type-v", 1, BATCHED, "CACHE_TYPE_V", OURS},
    {"-fa --flash-attn", OPTIONAL_SWITCH, ENGINE | BENCH, "FLASH_ATTN", TUNING,
     .neutral = "1|on|true|enabled|-1|auto", .lacking = "0|off|false|disabled"},
    {"--mlock", 0, ENGINE, "MLOCK", OURS},
    {"-lm --load-mode", 1, ENGINE | BENCH, "LOAD_MODE", TUNING, .lacking = "none|dio"},
    {"--mmap", 0, ENGINE, "MMAP", DEFAULT},
    {"--no-mmap", 0, ENGINE | BENCH, "NO_MMAP", TUNING},
    {"-dio --direct-io", 0, ENGINE, "DIO", TUNING},
    {"-ndio --no-direct-io", 0, ENGINE, "NO_DIO", DEFAULT},
    {"--repack", 0, ENGINE | BENCH, "REPACK", DEFAULT},
    {"-nr --no-repack", 0, ENGINE | BENCH, "NO_REPACK", TUNING},
    {"-kvu --kv-unified", 0, ENGINE, "KV_UNIFIED", DEFAULT},
    {"-no-kvu --no-kv-unified", 0, ENGINE, "NO_KV_UNIFIED", TUNING},
    {"--swa-full", 0, ENGINE, "SWA_FULL", TUNING},
    {"-dt --defrag-thold", 1, ENGINE, "DEFRAG_THOLD", TUNING},
    {"--warmup", 0, ENGINE, NULL, TUNING},
    {"--no-warmup", 0, ENGINE, NULL, DEFAULT},

    /* Placement, which cannot change a result */
    {"-dev --device", 1, ENGINE, "DEVICE", OURS, .excluded = "--isa"},
    {"-ngl --gpu-layers --n-gpu-layers", 1, ENGINE, "N_GPU_LAYERS", OURS},
    {"--list-devices", 0, ENGINE, NULL, OURS},
    {"-sm --split-mode", 1, ENGINE | BENCH, "SPLIT_MODE", TUNING, .neutral = "layer|none"},
    {"-mg --main-gpu", 1, ENGINE | BENCH, "MAIN_GPU", TUNING, .neutral = "0"},
    {"-ts --tensor-split", 1, ENGINE | BENCH, "TENSOR_SPLIT", TUNING, .neutral = "0"},
    {"-ot --override-tensor", 1, ENGINE | BENCH, "OVERRIDE_TENSOR", TUNING},
    {"-cmoe --cpu-moe", 0, ENGINE, "CPU_MOE", TUNING},
    {"-ncmoe --n-cpu-moe", 1, ENGINE | BENCH, "N_CPU_MOE", TUNING, .neutral = "0"},
    {"-rpc --rpc", 1, ENGINE | BENCH, "RPC", TUNING, OR_EMPTY},
    {"-fit --fit", 1, ENGINE, "FIT", TUNING},
    {"-fitt --fit-target", 1, ENGINE | BENCH, "FIT_TARGET", TUNING},
    {"-fitc --fit-ctx", 1, ENGINE | BENCH, "FIT_CTX", TUNING},
    {"-kvo --kv-offload", 0, ENGINE, "KV_OFFLOAD", DEFAULT},
    {"-nkvo --no-kv-offload", 0, ENGINE, "NO_KV_OFFLOAD", TUNING},
    {"--no-host", 0, ENGINE, "NO_HOST", TUNING},
    {"--op-offload --no-op-offload", 0, ENGINE, NULL, TUNING},

    /* Prompts and their ends */
    {"-p --prompt", 1, SCORERS | IDLE(BATCHED), NULL, REFUSED("-f - reads the text from a pipe")},
    {"-f --file -bf --binary-file", 1, IDLE(BATCHED), NULL, OURS},
    {"-e --escape", 0, SCORERS | SHARED, NULL, REFUSED("backslashes in a file are text")},
    {"--no-escape", 0, COMMON, NULL, DEFAULT},
    {"-n --predict --n-predict", 1, SAMPLING, "N_PREDICT", OURS},
    {"--ignore-eos", 0, SAMPLING, NULL, OURS},
    {"--context-shift", 0, WRITERS | IDLE(SCORERS), "CONTEXT_SHIFT", OURS},
    {"--no-context-shift", 0, WRITERS | IDLE(SCORERS), "NO_CONTEXT_SHIFT", OURS},
    {"--keep", 1, SAMPLING, NULL, OURS},
    {"--show-timings", 0, GENERATE, "SHOW_TIMINGS", OURS},
    {"--no-show-timings", 0, GENERATE, "NO_SHOW_TIMINGS", OURS},
    {"-ptc --print-token-count", 1, GENERATE, NULL, TUNING, .neutral = "-1"},
    {"-o --output --output-file", 1, GENERATE, NULL, REFUSED("redirect standard output")},
    {"--server-base", 1, GENERATE, NULL, REFUSED("quern-generate runs the model itself")},

    /* Sampling */
    {"--top-k", 1, SAMPLING, "TOP_K", OURS},
    {"-s --seed --temp --temperature --top-p --min-p --repeat-last-n --repeat-penalty "
     "--presence-penalty --frequency-penalty --samplers --sampler-seq --sampling-seq --top-nsigma "
     "--top-n-sigma --xtc-probability --xtc-threshold --typical --typical-p --dry-multiplier "
     "--dry-base --dry-allowed-length --dry-penalty-last-n --dry-sequence-breaker --dynatemp-range "
     "--dynatemp-exp --mirostat --mirostat-lr --mirostat-ent -l --logit-bias", 1, SAMPLING, NULL,
     OURS},
    {"--adaptive-target --adaptive-decay --grammar --grammar-file -j --json-schema -jf "
     "--json-schema-file", 1, SAMPLING, NULL, OURS},
    {"--tfs", 1, SAMPLING, NULL, REFUSED("there is no tail-free sampling"), .neutral = "1"},
    {"--penalize-nl", 0, SAMPLING, NULL, DEFAULT},
    {"-bs --backend-sampling", 0, SAMPLING, "BACKEND_SAMPLING", TUNING},

    /* Chat */
    {"--jinja", 0, WRITERS, "JINJA", DEFAULT},
    {"--no-jinja", 0, WRITERS, "NO_JINJA", REFUSED("templates are always run as Jinja")},
    {"--chat-template", 1, WRITERS, "CHAT_TEMPLATE", OURS, OR_EMPTY,
     .excluded = "--chat-template-file " NOT_CHAT},
    {"--chat-template-file", 1, WRITERS, "CHAT_TEMPLATE_FILE", OURS,
     .excluded = "--chat-template " NOT_CHAT},
    {"--chat-template-kwargs", 1, WRITERS, "CHAT_TEMPLATE_KWARGS LLAMA_CHAT_TEMPLATE_KWARGS", OURS,
     .excluded = NOT_CHAT},
    {"-rea --reasoning", 1, WRITERS, "REASONING", OURS,
     .excluded = "--reasoning-budget " NOT_CHAT},
    {"--reasoning-budget", 1, WRITERS, "THINK_BUDGET", OURS,
     .excluded = "--reasoning " NOT_CHAT},
    {"--reasoning-budget-message", 1, WRITERS, "THINK_BUDGET_MESSAGE",
     REFUSED("reasoning is never cut short"), OR_EMPTY, .excluded = NOT_CHAT},
    {"--reasoning-preserve", 0, WRITERS, "REASONING_PRESERVE", BY_TEMPLATE, .excluded = NOT_CHAT},
    {"--no-reasoning-preserve", 0, WRITERS, "NO_REASONING_PRESERVE", BY_TEMPLATE,
     .excluded = NOT_CHAT},
    {"--reasoning-format", 1, SERVER | IDLE(GENERATE), "THINK", OURS},
    {"--skip-chat-parsing", 0, SERVER | IDLE(GENERATE), "SKIP_CHAT_PARSING",
     REFUSED("--reasoning-format none leaves reasoning in the content")},
    {"--no-skip-chat-parsing", 0, MEDIA, "NO_SKIP_CHAT_PARSING", DEFAULT},

    /* Drafts, which never change the output */
    {"-md --model-draft --spec-draft-model", 1, DRAFTING, "SPEC_DRAFT_MODEL MODEL_DRAFT", OURS,
     OR_EMPTY, .excluded = "--hf-repo-draft"},
    {"-hfd -hfrd --hf-repo-draft --spec-draft-hf", 1, DRAFTING, "SPEC_DRAFT_HF_REPO HFD_REPO", OURS,
     OR_EMPTY, .excluded = "--model-draft"},
    {"--draft-max --spec-draft-n-max --draft --draft-n", 1, DRAFTING, "SPEC_DRAFT_N_MAX DRAFT_MAX",
     OURS},
    {"--draft-min --spec-draft-n-min --draft-n-min", 1, DRAFTING, "SPEC_DRAFT_N_MIN DRAFT_MIN",
     OURS},
    {"-ngld --gpu-layers-draft --n-gpu-layers-draft --spec-draft-ngl", 1, DRAFTING,
     "N_GPU_LAYERS_DRAFT", OURS},
    {"--spec-type", 1, DRAFTING, "SPEC_TYPE", OURS},
    {"--draft-p-min --spec-draft-p-min", 1, DRAFTING, "SPEC_DRAFT_P_MIN DRAFT_P_MIN", TUNING},
    {"--draft-p-split --spec-draft-p-split", 1, DRAFTING, "SPEC_DRAFT_P_SPLIT", TUNING},
    {"-ctkd --cache-type-k-draft --spec-draft-type-k", 1, DRAFTING | SHARED,
     "SPEC_DRAFT_CACHE_TYPE_K", TUNING, OTHER_CACHES},
    {"-ctvd --cache-type-v-draft --spec-draft-type-v", 1, DRAFTING | SHARED,
     "SPEC_DRAFT_CACHE_TYPE_V", TUNING, OTHER_CACHES},
    {"-cmoed --cpu-moe-draft --spec-draft-cpu-moe", 0, DRAFTING, "SPEC_DRAFT_CPU_MOE", TUNING},
    {"-ncmoed --n-cpu-moe-draft --spec-draft-n-cpu-moe --spec-draft-ncmoe", 1, DRAFTING,
     "SPEC_DRAFT_N_CPU_MOE", TUNING, .neutral = "0"},
    {"--spec-draft-backend-sampling", 0, DRAFTING, "SPEC_DRAFT_BACKEND_SAMPLING", TUNING},
    {"--no-spec-draft-backend-sampling", 0, DRAFTING, NULL, DEFAULT},
    {"--spec-default", 0, DRAFTING, NULL, TUNING},
    {"--spec-replace", 2, DRAFTING, NULL, TUNING},
    {"-td --threads-draft --spec-draft-threads -tbd --threads-batch-draft "
     "--spec-draft-threads-batch -devd --device-draft --spec-draft-device -cd --ctx-size-draft", 1,
     DRAFTING, NULL, OURS},
    {"-Cd --cpu-mask-draft --spec-draft-cpu-mask -Crd --cpu-range-draft --spec-draft-cpu-range "
     "--cpu-strict-draft --spec-draft-cpu-strict --prio-draft --spec-draft-prio --poll-draft "
     "--spec-draft-poll -Cbd --cpu-mask-batch-draft --spec-draft-cpu-mask-batch -Crbd "
     "--cpu-range-batch-draft --spec-draft-cpu-range-batch --cpu-strict-batch-draft "
     "--spec-draft-cpu-strict-batch --prio-batch-draft --spec-draft-prio-batch --poll-batch-draft "
     "--spec-draft-poll-batch -otd --override-tensor-draft --spec-draft-override-tensor", 1,
     DRAFTING, NULL, TUNING},
    {"-lcs --lookup-cache-static -lcd --lookup-cache-dynamic --spec-ngram-mod-n-min "
     "--spec-ngram-mod-n-max --spec-ngram-mod-n-match --spec-ngram-simple-size-n "
     "--spec-ngram-simple-size-m --spec-ngram-simple-min-hits --spec-ngram-map-k-size-n "
     "--spec-ngram-map-k-size-m --spec-ngram-map-k-min-hits --spec-ngram-map-k4v-size-n "
     "--spec-ngram-map-k4v-size-m --spec-ngram-map-k4v-min-hits --spec-ngram-size-n "
     "--spec-ngram-size-m --spec-ngram-min-hits", 1, DRAFTING, NULL, TUNING},

    /* Images and sound */
    {"-mm --mmproj", 1, WRITERS, "MMPROJ", OURS, OR_EMPTY},
    {"-mmu --mmproj-url", 1, MEDIA, "MMPROJ_URL", BY_HUB, OR_EMPTY},
    {"--image", 1, SERVER, NULL, REFUSED("a request brings its own pictures")},
    {"--media-path", 1, GENERATE, NULL, REFUSED("name a picture with --image")},
    {"--audio --video", 1, MEDIA, NULL, NO_MEDIA},
    {"--mmproj-auto", 0, WRITERS, "MMPROJ_AUTO", OURS},
    {"--no-mmproj --no-mmproj-auto", 0, WRITERS, "NO_MMPROJ_AUTO NO_MMPROJ", OURS},
    {"--mmproj-offload", 0, WRITERS, "MMPROJ_OFFLOAD", OURS},
    {"--no-mmproj-offload", 0, WRITERS, "NO_MMPROJ_OFFLOAD", OURS},
    {"--image-min-tokens", 1, WRITERS, "IMAGE_MIN_TOKENS", OURS},
    {"--image-max-tokens", 1, WRITERS, "IMAGE_MAX_TOKENS", OURS},
    {"--mtmd-batch-max-tokens", 1, SERVER, "MTMD_BATCH_MAX_TOKENS", TUNING},
    {"-hfv -hfrv --hf-repo-v -hffv --hf-file-v -mv --model-vocoder", 1, SHARED, NULL, TUNING},
    {"--tts-use-guide-tokens", 0, IDLE(SERVER), NULL, TUNING},

    /* The server's access. Nothing here may be ignored. */
    {"--host", 1, SERVER, "HOST", OURS},
    {"--port", 1, SERVER, "PORT", OURS},
    {"--api-prefix", 1, SERVER, "API_PREFIX", OURS},
    {"--api-key-file", 1, SERVER, "API_KEY_FILE", OURS},
    {"--ssl-key-file", 1, SERVER, "SSL_KEY_FILE", NO_TLS, OR_EMPTY},
    {"--ssl-cert-file", 1, SERVER, "SSL_CERT_FILE", NO_TLS, OR_EMPTY},
    {"--cors-origins", 1, SERVER, "CORS_ORIGINS", OURS},
    {"--cors-methods", 1, SERVER, "CORS_METHODS", ANY_ROUTE},
    {"--cors-headers", 1, SERVER, "CORS_HEADERS", ANY_ROUTE, .neutral = "*"},
    {"--cors-credentials", 0, SERVER, "CORS_CREDENTIALS", ANY_ROUTE},
    {"--no-cors-credentials", 0, SERVER, "NO_CORS_CREDENTIALS", DEFAULT},
    {"--slots", 0, SERVER, "ENDPOINT_SLOTS", OURS},
    {"--no-slots", 0, SERVER, "NO_ENDPOINT_SLOTS", OURS},
    {"--path", 1, SERVER, "STATIC_PATH", REFUSED("the server has no static files"), OR_EMPTY},
    {"--tools", 1, SERVER, "TOOLS", NO_TOOLS, OR_EMPTY},
    {"-ag --agent", 0, SERVER, "AGENT", NO_TOOLS},
    {"-no-ag --no-agent", 0, SERVER, "NO_AGENT", DEFAULT},
    {"--ui-mcp-proxy --webui-mcp-proxy", 0, SERVER, "UI_MCP_PROXY WEBUI_MCP_PROXY", NO_TOOLS},
    {"--no-ui-mcp-proxy --no-webui-mcp-proxy", 0, SERVER, "NO_UI_MCP_PROXY", DEFAULT},
    {"--mcp-servers-config", 1, SERVER, "MCP_SERVERS_CONFIG", NO_TOOLS, OR_EMPTY},
    {"--mcp-servers-json", 1, SERVER, "MCP_SERVERS_JSON", NO_TOOLS, OR_EMPTY},

    /* The rest of the server */
    {"-a --alias", 1, SERVER, "ALIAS", OURS},
    {"--tags", 1, SERVER, "TAGS", TUNING},
    {"-to --timeout", 1, SERVER, "TIMEOUT", OURS},
    {"--sse-ping-interval", 1, SERVER, "SSE_PING_INTERVAL", OURS},
    {"--threads-http", 1, SERVER, "THREADS_HTTP", TUNING, .neutral = "-1"},
    {"--reuse-port", 0, SERVER, "REUSE_PORT", TUNING},
    {"--sleep-idle-seconds", 1, SERVER, NULL, TUNING, .neutral = "-1"},
    {"--metrics", 0, SERVER, "ENDPOINT_METRICS", DEFAULT},
    {"--props", 0, SERVER, "ENDPOINT_PROPS", TUNING},
    {"--ui --webui", 0, SERVER, "UI WEBUI", TUNING},
    {"--no-ui --no-webui", 0, SERVER, "NO_UI NO_WEBUI", DEFAULT},
    {"--ui-config --webui-config", 1, SERVER, "UI_CONFIG WEBUI_CONFIG", TUNING},
    {"--ui-config-file --webui-config-file", 1, SERVER, "UI_CONFIG_FILE WEBUI_CONFIG_FILE", TUNING},
    {"--models-dir", 1, SERVER, "MODELS_DIR", ONE_MODEL, OR_EMPTY},
    {"--models-preset", 1, SERVER, "MODELS_PRESET", ONE_MODEL, OR_EMPTY},
    {"--models-max", 1, SERVER, "MODELS_MAX", TUNING},
    {"--models-autoload", 0, SERVER, "MODELS_AUTOLOAD", TUNING},
    {"--no-models-autoload", 0, SERVER, "NO_MODELS_AUTOLOAD", DEFAULT},
    {"--lora-init-without-apply", 0, SERVER, NULL, REFUSED("adapters apply to every request")},
    {"--prefill-assistant", 0, SERVER, "PREFILL_ASSISTANT", OURS},
    {"--no-prefill-assistant", 0, SERVER, "NO_PREFILL_ASSISTANT", OURS},
    {"-cb --cont-batching", 0, SERVER, "CONT_BATCHING", DEFAULT},
    {"-nocb --no-cont-batching", 0, SERVER, "NO_CONT_BATCHING", TUNING},
    {"--cache-prompt", 0, SERVER, "CACHE_PROMPT", OURS},
    {"--no-cache-prompt", 0, SERVER, "NO_CACHE_PROMPT", OURS},
    {"--cache-reuse", 1, SERVER, "CACHE_REUSE", TUNING, .neutral = "0"},
    {"-sps --slot-prompt-similarity", 1, SERVER, NULL, TUNING},
    {"--cache-idle-slots", 0, SERVER, "CACHE_IDLE_SLOTS", TUNING},
    {"--no-cache-idle-slots", 0, SERVER, "NO_CACHE_IDLE_SLOTS", TUNING},
    {"-cram --cache-ram", 1, SERVER | IDLE(GENERATE), "CACHE_RAM", TUNING},
    {"-ctxcp --ctx-checkpoints --swa-checkpoints", 1, SERVER | IDLE(GENERATE), "CTX_CHECKPOINTS",
     TUNING},
    {"-cms --checkpoint-min-step -cpent --checkpoint-every-n-tokens", 1, SERVER | IDLE(GENERATE),
     "CHECKPOINT_MIN_SPACING_NT CHECKPOINT_EVERY_NT", TUNING},

    /* Embeddings */
    {"--pooling", 1, EMBED | SERVER, "POOLING", OURS},
    {"--embedding --embeddings", 0, SERVER, "EMBEDDINGS", OURS},
    {"--rerank --reranking", 0, SERVER, "RERANKING", OURS},

    /* Writing models */
    {"-o", 1, QUANTIZE, NULL, REFUSED("name the output between IN and TYPE")},
    {"--use-temp-file --no-lazy --trust-remote-code", 0, CONVERT, NULL, TUNING},
    {"--bigendian", 0, CONVERT, NULL, REFUSED("files are little-endian")},
    {"--dspark", 0, CONVERT, NULL, REFUSED("only prediction heads convert; see --mtp")},
    {"--target-model-dir", 1, CONVERT, NULL, REFUSED("only prediction heads convert; see --mtp")},
    {"--mistral-format --disable-mistral-community-chat-template "
     "--fuse-gate-up-exps", 0, CONVERT, NULL,
     REFUSED("each family has one layout")},
    {0},
};
// clang-format on

static_assert(COUNT(llama_flags) <= MAX_LLAMA_FLAGS, "Unmet has a mark for each row");

static unsigned bit_of(const Tool *tool) {
    for (size_t i = 0; i < COUNT(tool_names); i++)
        if (!strcmp(tool->name, tool_names[i])) return 1U << i;
    return OTHER;
}

LlamaUse llama_use(const LlamaFlag *flag, const Tool *tool) {
    const unsigned bit = bit_of(tool);
    if (flag->tools & bit) return USE_ACTIVE;
    return flag->tools & IDLE(bit) ? USE_IDLE : USE_UNKNOWN;
}

bool reads_variables(const Tool *tool) {
    return bit_of(tool) & COMMON;
}
