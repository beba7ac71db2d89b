#include "common/drafting.h"
#include "common/generation.h"
#include "common/vision.h"
#include "server.h"

ServerFlags flags = {
    .http.prefix = "",
    .scheduler.drafting.lookup = true,
    .pooling = POOLING_DECLARED,
    .reasoning_format = 1,
};

static const char *const norms[] = {"2", "-1", NULL}, *const budgets[] = {"-1", "0", NULL};

static QuernStatus set_normalizing(void *target, const char *value, QuernError *err) {
    int32_t off;
    TRY(parse_choice(value, norms, &off, err));
    *(Normalizing *)target = off ? NORMALIZE_OFF : NORMALIZE_ON;
    return QUERN_OK;
}

static QuernStatus set_budget(void *target, const char *value, QuernError *err) {
    int32_t none;
    TRY(parse_choice(value, budgets, &none, err));
    if (none) *(int32_t *)target = THINKING_OFF;
    return QUERN_OK;
}

static QuernStatus set_variables(void *target, const char *value, QuernError *err) {
    json_t **variables = target;
    json_decref(*variables);
    *variables = json_loads(value, 0, NULL);
    return json_is_object(*variables) ? QUERN_OK
                                      : FAIL(err, QUERN_ERR_ARGUMENT, "is not a JSON object");
}

static QuernStatus set_prefix(void *target, const char *value, QuernError *err) {
    if (*value && (*value != '/' || text_ends(text_of(value), TEXT("/"))))
        return FAIL(err, QUERN_ERR_ARGUMENT, "must start with a slash, and not end with one");
    *(const char **)target = value;
    return QUERN_OK;
}

static const Option network_options[] = {
    {.names = "--host",
     .value = "HOST",
     OPT_STRING(&flags.http.host),
     .initial = "127.0.0.1",
     .help = "the address to listen on"},
    {.names = "--port",
     .value = "N",
     OPT_INT(&flags.http.port, 0, 65535),
     .initial = "8080",
     .help = "the port; 0 takes a free one"},
    {.names = "--api-prefix",
     .value = "PATH",
     OPT_CALL(set_prefix, &flags.http.prefix),
     .help = "put this before every route"},
    {.names = "--api-key",
     .value = "KEYS",
     OPT_CALL(access_add_keys, &flags.access),
     .help = "demand one of these keys, parted by commas; each has its own cache and saved slots"},
    {.names = "--api-key-file",
     .value = "FILE",
     OPT_STRING(&flags.key_file),
     .complete = COMPLETE_FILE,
     .help = "or one of this file's lines, but for those that start with #"},
    {.names = "--cors-origins",
     .value = "ORIGINS",
     OPT_CALL(access_add_origins, &flags.access),
     .help = "let web pages of these origins call; localhost means any local page, and * any"},
    {.names = "--allow-host",
     .value = "NAMES",
     OPT_CALL(access_add_hosts, &flags.access),
     .help = "on loopback, answer to these names too, as a proxy may need; * means any"},
    {0},
};

static const Option limit_options[] = {
    {.names = "-np --parallel",
     .value = "N",
     OPT_INT(&flags.slots, -1, MAX_SLOTS),
     .help = "slots: the prompts that run at once, sharing the context (default: 8)"},
    {.names = "--max-queue",
     .value = "N",
     OPT_INT(&flags.scheduler.max_waiting, 1, 1 << 20),
     .initial = "2048",
     .help = "the most prompts or texts that may wait"},
    {.names = "--max-connections",
     .value = "N",
     OPT_INT(&flags.http.max_connections, 1, 1 << 16),
     .initial = "256",
     .help = "the most open connections"},
    {.names = "--max-body",
     .value = "N",
     OPT_INT(&flags.max_body_mib, 1, 1024),
     .help = "the most MiB in a request (default: 8, or 32 with a vision tower)"},
    {.names = "--max-memory",
     .value = "N",
     OPT_INT(&flags.max_memory_mib, 1, INT32_MAX),
     .help = "the most MiB that all requests together may hold, beside the model and its cache "
             "(default: 512, or 64 times --max-body if that is more)"},
    {.names = "-to --timeout",
     .value = "N",
     OPT_INT(&flags.http.timeout, 1, INT32_MAX),
     .initial = "60",
     .help = "seconds that a client may idle, take to send a request, or leave a reply unread"},
    {.names = "--drain-timeout",
     .value = "N",
     OPT_INT(&flags.drain_seconds, 0, INT32_MAX),
     .initial = "60",
     .help = "seconds that requests get to finish after SIGTERM or SIGINT"},
    {.names = "--sse-ping-interval",
     .value = "N",
     OPT_INT(&flags.ping_seconds, -1, INT32_MAX),
     .initial = "30",
     .help = "seconds between comments in a silent stream; -1 sends none"},
    {0},
};

static const Option route_options[] = {
    {.names = "-a --alias",
     .value = "NAME",
     OPT_STRING(&flags.alias),
     .help = "the model's name in replies (default: its path)"},
    {.names = "--spm-infill", OPT_SET(&flags.suffix_first), .help = "put infill's suffix first"},
    {.names = "--slot-save-path",
     .value = "FOLDER",
     OPT_STRING(&flags.slot_folder),
     .complete = COMPLETE_FOLDER,
     .help = "let clients save slots to files here, and restore them"},
    {.names = "--slots", OPT_CLEAR(&flags.hides_slots), .help = "serve GET /slots (the default)"},
    {.names = "--no-slots", OPT_SET(&flags.hides_slots), .help = "turn off GET /slots"},
    {.names = "--cache-prompt",
     OPT_CLEAR(&flags.cold),
     .help = "reuse earlier prompts (the default)"},
    {.names = "--no-cache-prompt",
     OPT_SET(&flags.cold),
     .help = "reuse no earlier prompt unless a request asks to"},
    {.names = "--chat-template",
     .value = "TEXT",
     OPT_STRING(&flags.template),
     .help = "a Jinja template, or a name such as chatml or llama3, in the place of the model's"},
    {.names = "--chat-template-file",
     .value = "FILE",
     OPT_STRING(&flags.template_file),
     .complete = COMPLETE_FILE,
     .help = "read that template from a file"},
    {.names = "--chat-template-kwargs",
     .value = "JSON",
     OPT_CALL(set_variables, &flags.template_variables),
     .help = "an object of more variables for the template"},
    {.names = "-rea --reasoning",
     .value = "MODE",
     OPT_INDEX(&flags.thinking, CHOICES("auto", "on", "off")),
     .help = "whether the template asks the model to reason; auto is on unless a request says no"},
    {.names = "--reasoning-budget",
     .value = "BUDGET",
     OPT_CALL(set_budget, &flags.thinking),
     .choices = budgets,
     .help = "llama.cpp's spelling of auto and off"},
    {.names = "--reasoning-format",
     .value = "FORMAT",
     OPT_INDEX(&flags.reasoning_format, reasoning_formats),
     .help = "none leaves reasoning in the content"},
    {.names = "--prefill-assistant",
     OPT_CLEAR(&flags.no_prefill),
     .help = "continue a last message from the assistant (the default)"},
    {.names = "--no-prefill-assistant",
     OPT_SET(&flags.no_prefill),
     .help = "answer a last message from the assistant, rather than continue it"},
    {.names = "--embeddings --embedding",
     OPT_SET(&flags.embeddings),
     .help = "serve vectors or scores rather than text; an encoder does without this"},
    {.names = "--reranking --rerank", OPT_SET(&flags.reranking), .help = "--pooling rank"},
    {.names = "--pooling",
     .value = "KIND",
     OPT_INDEX(&flags.pooling, qn_pooling_names),
     .help = "how tokens become one vector, if not as the model declares"},
    {.names = "--embd-normalize",
     .value = "NORM",
     OPT_CALL(set_normalizing, &flags.scheduler.normalizing),
     .choices = norms,
     .help = "give vectors a length of 1 and put scores through a sigmoid, or do neither"},
    {.names = "--truncate",
     OPT_SET(&flags.scheduler.truncate),
     .help = "cut a text to embed or rank that has too many tokens, rather than refuse it"},
    {0},
};

static const Option request_options[] = {
    {.names = "-n --predict --n-predict",
     .value = "N",
     OPT_INT(&flags.predict, -2, INT32_MAX),
     .initial = "-1",
     .help = "the most tokens to generate; -1 sets no limit"},
    {.names = "-r --reverse-prompt --stop",
     .value = "TEXT",
     OPT_LIST(&generation_flags.stops),
     .help = "stop just before this text; may be repeated"},
    {.names = "-sp --special",
     OPT_SET(&generation_flags.special),
     .help = "write control tokens too, except on the chat routes"},
    {.group = shift_options},
    {.group = constraint_options},
    {.group = sampling_options},
    {.names = "--ignore-eos",
     OPT_SET(&flags.ignore_eos),
     .help = "never pick a token that ends the text"},
    {0},
};

static const Option drafting_options[] = {
    {.group = draft_options},
    {.names = "--no-lookup",
     OPT_CLEAR(&flags.scheduler.drafting.lookup),
     .help = "do not draft from each request's own text"},
    {0},
};

static const Option picture_options[] = {
    {.group = vision_options},
    {.names = "--media-path",
     .value = "FOLDER",
     OPT_STRING(&flags.media_folder),
     .complete = COMPLETE_FOLDER,
     .help = "let every client name the pictures in this folder, as file://NAME"},
    {0},
};

const Option server_options[] = {
    {.group = model_options},
    {.heading = "Network", .group = network_options},
    {.heading = "Limits", .group = limit_options},
    {.heading = "Routes", .group = route_options},
    {.heading = "Pictures", .group = picture_options},
    {.heading = "Defaults for requests", .group = request_options},
    {.heading = "Drafting", .group = drafting_options},
    {.heading = "Presets", .group = preset_options},
    {.group = engine_options},
    {0},
};
