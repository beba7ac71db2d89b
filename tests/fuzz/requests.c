/* The server's routes, with no socket. */
#include <stdlib.h>

#include "fuzz.h"
#include "server/key_folders.h"
#include "server/server.h"

static QuernError err;

const char *query_value(const Request *r, const char *name) {
    (void)r;
    return strcmp(name, "action") ? NULL : "erase";
}

QuernStatus check_wanted(Request *r, QuernError *error) {
    (void)r, (void)error;
    return QUERN_OK;
}

/* There are no keys. */
QuernStatus key_folder(char *path, int32_t key, bool create, QuernError *error) {
    (void)path, (void)key, (void)create, (void)error;
    abort();
}

static int load(int n_operands, char **operands) {
    if (n_operands != 1 || server_find_tower(operands[0], &err) ||
        server_load(operands[0], NULL, &err))
        abort();
    return EXIT_OK;
}

/* A short context ends every generation soon. */
static void start(char *model) {
    static const Tool tool = {
        .name = "fuzz", .options = server_options, .max_operands = 1, .run = load};
    char *words[] = {"fuzz", "-q", "-t",           "1",        "-c",  "96",
                     "-np",  "2",  "--media-path", "../media", model, NULL};
    if (!server.scheduler && tool_main(&tool, COUNT(words) - 1, words)) abort();
}

/* A path, a zero, and a body. */
static void post(Text input) {
    const Text path = take_part(&input);
    const Endpoint *route = server_routes;
    while (route->path && !text_starts(path, (Text){route->path, strcspn(route->path, "*")}))
        route++;
    if (!route->path) return;
    Budget budget = {.limit = 256 << 20}; /* or a header alone could ask for gigabytes of pixels */
    Request r = {.code = 200, .route = route, .tail = "0", .account.budget = &budget};
    bool ok = OK(parse_body(&r.json, (const uint8_t *)input.data, input.size, &err)) &&
              OK(route->handle(&r, &err));
    while (ok && r.next && !r.done) ok = OK(r.next(&r, &r.done, &err));
    if (r.release) r.release(r.state);
    json_decref(r.json);
    json_decref(r.details);
    free(r.out.data);
}

void fuzz_request(Text input) {
    start("../served.gguf");
    post(input);
}

void fuzz_picture_request(Text input) {
    start("../checkpoints/seeing");
    post(input);
}

void fuzz_embed_request(Text input) {
    start("../encoder.gguf");
    post(input);
}
