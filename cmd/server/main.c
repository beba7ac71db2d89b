/* quern-server: the life of the process. */
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/clock.h"
#include "common/drafting.h"
#include "common/generation.h"
#include "common/vision.h"
#include "key_folders.h"
#include "memory.h"
#include "server.h"

enum { DEFAULT_MEMORY_MIB = 512, BODIES_IN_MEMORY = 64 };

/* The second has room for a phone's largest photos, in base64. */
enum { TEXT_BODY_MIB = 8, PICTURE_BODY_MIB = 32 };

/* A pipe that gets a byte for each signal, whichever thread takes it. */
static int signals[2];

static void on_signal(int number) {
    (void)number;
    const int saved = errno;
    (void)!write(signals[1], "", 1);
    errno = saved;
}

static void catch_signals(void) {
    const struct sigaction action = {.sa_handler = on_signal, .sa_flags = SA_RESTART};
    sigaction(SIGTERM, &action, NULL);
    sigaction(SIGINT, &action, NULL);
}

/* Waits a moment, and says whether a signal has come. */
static bool is_signalled(int milliseconds) {
    struct pollfd pending = {.fd = signals[0], .events = POLLIN};
    char byte;
    return poll(&pending, 1, milliseconds) > 0 && read(signals[0], &byte, 1) == 1;
}

/* Lets the requests finish, until time runs out or another signal comes. */
static void drain(Http *http) {
    http_set_phase(http, HTTP_DRAINING);
    const double end = qn_seconds() + flags.drain_seconds;
    if (http_patrol(http)) report_note("finishing the requests in progress; signal again to stop");
    while (http_patrol(http) && qn_seconds() < end && !is_signalled(10)) continue;

    /* Those that are left get a moment to be told. */
    const int left = http_patrol(http);
    if (left) report_warning("stopping with %d request%s unfinished", left, left > 1 ? "s" : "");
    http_set_phase(http, HTTP_STOPPING);
    qn_scheduler_abort(server.scheduler);
    for (int i = 0; i < 100 && http_patrol(http); i++) is_signalled(10);
}

static QuernStatus announce(const Http *http, QuernError *err) {
    if (cli.json)
        return print_json(json_pack("{ss+ si}", "url", http_url(http), flags.http.prefix, "port",
                                    http_port(http)),
                          err);
    printf("%s%s\n", http_url(http), flags.http.prefix);
    return QUERN_OK;
}

/* The port is taken first, so that a mistake there costs no time and /health can say "loading". */
static QuernStatus serve(const char *path, const char *draft, QuernError *err) {
    TRY(server_find_tower(path, err));
    if (!flags.max_body_mib) flags.max_body_mib = server.tower ? PICTURE_BODY_MIB : TEXT_BODY_MIB;
    flags.http.max_body = (size_t)flags.max_body_mib << 20;
    flags.http.access = &flags.access;
    flags.http.routes = server_routes;
    if (!flags.max_memory_mib)
        flags.max_memory_mib = MAX(DEFAULT_MEMORY_MIB, BODIES_IN_MEMORY * flags.max_body_mib);
    memory_start((size_t)flags.max_memory_mib << 20, flags.http.max_body);
    signal(SIGPIPE, SIG_IGN);
    if (pipe(signals) || fcntl(signals[1], F_SETFL, O_NONBLOCK))
        return FAIL_ERRNO(err, "a pipe for signals");
    Http *http;
    QuernStatus status = http_start(&http, &flags.http, err);
    if (!status && !http_is_local(http) && !flags.access.keys.size)
        report_warning("%s: anyone who can reach it may use it; see --api-key", http_url(http));
    if (!status) status = server_load(path, draft, err);
    if (!status) {
        catch_signals();
        http_set_phase(http, HTTP_SERVING);
        status = announce(http, err);
    }
    if (!status && flush_output()) {
        /* A lost device never comes back, so the server ends and can be started anew. */
        while (!is_signalled(200) && !qn_scheduler_health(server.scheduler, NULL))
            http_patrol(http);
        drain(http);
        status = qn_scheduler_health(server.scheduler, err);
    }
    http_stop(http);
    return status;
}

static QuernStatus read_keys(QuernError *err) {
    static const char *const variables[] = {"QUERN_API_KEY", "LLAMA_API_KEY"};
    for (size_t i = 0; i < COUNT(variables) && !flags.access.keys.size; i++) {
        const char *keys = option_typed("--api-key-file") ? NULL : getenv(variables[i]);
        if (!keys || !access_add_keys(&flags.access, keys, err)) continue;
        qn_error_prefix(err, variables[i]);
        return err->status;
    }
    return flags.key_file ? access_read_keys(&flags.access, flags.key_file, err) : QUERN_OK;
}

static QuernStatus check_folder(const char *flag, const char *path, QuernError *err) {
    if (!path) return QUERN_OK;
    char inside[PATH_MAX];
    TRY(qn_path(inside, err, "%s/.", path));
    if (!*path) return FAIL(err, QUERN_ERR_ARGUMENT, "%s: is empty", flag);
    return access(inside, R_OK | X_OK) ? FAIL_ERRNO(err, "%s", path) : QUERN_OK;
}

static int check_usage(void) {
    if (apply_preset() || check_draft_usage() || check_vision_usage() ||
        check_shift_and_constraint(flags.ignore_eos))
        return EXIT_USAGE;
    if (flags.template && flags.template_file)
        return report_usage("--chat-template and --chat-template-file: give only one of them");
    QuernError err;
    if (flags.template && qn_chat_check_name(text_of(flags.template), &err))
        return report_usage("--chat-template: %s", err.message);
    if (flags.reranking && flags.pooling != POOLING_DECLARED && flags.pooling != POOLING_RANK)
        return report_usage("--reranking: conflicts with --pooling");
    return EXIT_OK;
}

static int run(int n_operands, char **operands) {
    (void)n_operands, (void)operands;
    QuernError err;
    const char *path, *draft;
    char *fetched = NULL;
    int status = check_usage();
    if (!status && read_keys(&err)) status = report_error(&err);
    if (!status && (check_folder("--slot-save-path", flags.slot_folder, &err) ||
                    check_folder("--media-path", flags.media_folder, &err)))
        status = report_error(&err);
    if (!status) status = find_model(&path, false);
    if (!status) status = find_draft(&draft, &fetched);
    if (!status && serve(path, draft, &err)) status = report_error(&err);
    server_unload();
    free(fetched);
    key_folders_free();
    access_free(&flags.access);
    json_decref(flags.template_variables);
    return status;
}

static const Section sections[] = {
    {"Routes", "Fields, errors and server-sent events are those of llama.cpp and OpenAI. "
               "docs/server.md lists them.\n\n"
               "  POST /completion, /v1/completions   continue prompts\n"
               "  POST /infill                        fill in code\n"
               "  POST /v1/chat/completions           chat, with tool calls and pictures\n"
               "  POST /apply-template                show a chat's prompt\n"
               "  POST /v1/embeddings, /embeddings    vectors, from an encoder\n"
               "  POST /v1/rerank                     scores, from a reranker\n"
               "  POST /tokenize, /detokenize         text to ids and back\n"
               "  POST /slots/N?action=ACTION         save, restore or erase\n"
               "  GET  /health, /v1/models, /props, /slots, /metrics"},
    {"Slots and the cache",
     "The slots share one context of -c tokens, and any request may use all of it. A prompt "
     "reuses the longest start that is cached for its API key, and a large request takes turns "
     "with "
     "the others. On the CPU a request with a "
     "seed gives the same text whatever else runs, whatever was cached, and with or without "
     "speculation."},
    {"Pictures",
     "With a vision tower, a chat takes image_url parts, and a completion's prompt takes "
     "multimodal_data. A picture is a JPEG, PNG or WebP file, given as a data URI, as base64, or "
     "as "
     "file://NAME under --media-path. The server fetches no URL. A picture is cached by its "
     "content, so a second question about it encodes nothing again."},
    {"Access",
     "A request from a web page is refused unless --cors-origins has the page's origin. On "
     "loopback, so is one whose Host is not localhost, an address or a name of --allow-host. With "
     "a key, every route but /health needs it, as \"Authorization: Bearer KEY\" or as "
     "\"X-Api-Key: KEY\". If no flag gives keys, they are read from QUERN_API_KEY, or else from "
     "LLAMA_API_KEY."},
    {"Stopping",
     "After SIGTERM or SIGINT new requests get 503, those in progress finish, and the exit status "
     "is 0. A second signal, or --drain-timeout, ends them with an error. If a GPU is lost, the "
     "requests in progress fail and the exit status is 1."},
    {0},
};

static const Example examples[] = {
    {"Serve a chat model from the hub.", "quern-server -hf HuggingFaceTB/SmolLM2-135M-Instruct"},
    {"Serve code completion where llama.vim looks for it.",
     "quern-server -m model.gguf --port 8012"},
    {"Serve embeddings, to web pages on this machine too.",
     "quern-server -hf sentence-transformers/all-MiniLM-L6-v2 --cors-origins localhost"},
    {0},
};

static const Tool tool = {
    .name = "server",
    .summary = "serve a model over HTTP",
    .usage = "(-m PATH | -hf REPO) [options]",
    .description = "Serves completion, infill and chat from a decoder, or embeddings and reranking "
                   "from an encoder, to clients of llama.cpp and OpenAI. When it is ready it "
                   "prints its URL, or with --json an object that has url and port. With -v it "
                   "logs each request, but never the text.",
    .sections = sections,
    .examples = examples,
    .options = server_options,
    .run = run,
};

int main(int argc, char **argv) {
    return tool_main(&tool, argc, argv);
}
