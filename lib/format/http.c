#include "format/http.h"

#include <curl/curl.h>
#include <dlfcn.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/file.h"
#include "config.h"

// clang-format off
#define CURL_FUNCTIONS(X) \
    X(easy_init) X(easy_cleanup) X(easy_reset) X(easy_setopt) X(easy_getinfo) X(easy_perform) \
    X(easy_strerror) X(easy_escape) X(free)
// clang-format on

struct Http {
    CURL *handle;
#define DECLARE(name) __typeof__(curl_##name) *(name);
    CURL_FUNCTIONS(DECLARE)
};

typedef struct Transfer {
    Http *http;
    const HttpRequest *request;
    uint64_t received;
    QuernStatus status; /* of the body callback */
    QuernError *err;
} Transfer;

static bool load_curl(Http *http) {
    /* Never closed: the TLS libraries behind it leave exit handlers. */
    void *library = dlopen("libcurl.so.4", RTLD_NOW);
    if (!library) library = dlopen("libcurl-gnutls.so.4", RTLD_NOW);
#define LOAD(name) &&(http->name = dlsym(library, "curl_" #name))
    return library CURL_FUNCTIONS(LOAD);
}

QuernStatus qn_http_open(Http **http, QuernError *err) {
    Http loaded;
    if (!load_curl(&loaded)) return FAIL(err, QUERN_ERR_UNSUPPORTED, "libcurl: %s", dlerror());
    if (!(*http = malloc(sizeof(loaded)))) return FAIL_MEMORY(err);
    loaded.handle = loaded.easy_init();
    **http = loaded;
    return loaded.handle ? QUERN_OK : FAIL(err, QUERN_ERR_IO, "libcurl: failed to start");
}

void qn_http_close(Http *http) {
    if (http) http->easy_cleanup(http->handle);
    free(http);
}

static size_t on_header(char *data, size_t one, size_t size, void *user) {
    const HttpRequest *request = ((Transfer *)user)->request;
    char line[512], name[64], value[256];
    snprintf(line, sizeof(line), "%.*s", (int)MIN(size, sizeof(line) - 1), data);
    if (request->header && sscanf(line, "%63[^:]: %255[^\r\n]", name, value) == 2)
        request->header(request->user, name, value);
    return one * size;
}

static size_t on_body(char *data, size_t one, size_t size, void *user) {
    Transfer *t = user;
    long code = 0;
    t->http->easy_getinfo(t->http->handle, CURLINFO_RESPONSE_CODE, &code);
    if (code != 200 && code != 206) return 0;
    const uint64_t at = (code == 206 ? t->request->offset : 0) + t->received;
    t->status = t->request->body(t->request->user, at, data, size, t->err);
    t->received += size;
    return t->status ? 0 : one * size;
}

#define SET(option, value) http->easy_setopt(http->handle, CURLOPT_##option, value)

static void set_defaults(Http *http) {
    http->easy_reset(http->handle);
    SET(USERAGENT, "quern/" QN_VERSION);
    SET(NOSIGNAL, 1L);
    SET(FOLLOWLOCATION, 1L);
    SET(MAXREDIRS, 10L);
    SET(SUPPRESS_CONNECT_HEADERS, 1L);
    SET(BUFFERSIZE, 512L << 10);
    SET(CONNECTTIMEOUT, 10L);

    /* A stalled transfer ends; a slow one does not. */
    const char *timeout = getenv("HF_HUB_DOWNLOAD_TIMEOUT");
    const long seconds = timeout ? strtol(timeout, NULL, 10) : 0;
    SET(LOW_SPEED_LIMIT, 1L);
    SET(LOW_SPEED_TIME, seconds > 0 ? MIN(seconds, 86400) : 30L);

    /* The curl program reads these, but the library does not. */
    const char *bundle = getenv("CURL_CA_BUNDLE"), *folder = getenv("SSL_CERT_DIR");
    if (!bundle || !*bundle) bundle = getenv("SSL_CERT_FILE");
    if (bundle && *bundle) SET(CAINFO, bundle);
    if (folder && *folder) SET(CAPATH, folder);
}

QuernStatus qn_http_request(Http *http, const HttpRequest *request, long *code, QuernError *err) {
    Transfer transfer = {http, request, .err = err};
    char why[CURL_ERROR_SIZE] = "", range[32];
    snprintf(range, sizeof(range), "%" PRIu64 "-", request->offset);
    set_defaults(http);
    SET(URL, request->url);
#if CURL_AT_LEAST_VERSION(7, 85, 0)
    SET(REDIR_PROTOCOLS_STR, strncmp(request->url, "https:", 6) ? "http,https" : "https");
#endif
    SET(NOBODY, (long)!request->body);
    SET(RANGE, request->offset ? range : NULL);
    SET(XOAUTH2_BEARER, request->token);
    if (request->token) SET(HTTPAUTH, CURLAUTH_BEARER);
    SET(HEADERFUNCTION, on_header);
    SET(HEADERDATA, &transfer);
    SET(WRITEFUNCTION, on_body);
    SET(WRITEDATA, &transfer);
    SET(ERRORBUFFER, why);
    const CURLcode result = http->easy_perform(http->handle);
    SET(ERRORBUFFER, NULL);

    *code = 0;
    http->easy_getinfo(http->handle, CURLINFO_RESPONSE_CODE, code);
    TRY(transfer.status);
    if (!result || result == CURLE_WRITE_ERROR) return QUERN_OK; /* we declined an error page */
    return FAIL(err, QUERN_ERR_IO, "%s: %s", request->url,
                *why ? why : http->easy_strerror(result));
}

QuernStatus qn_http_escape(Http *http, char *escaped, const char *path, QuernError *err) {
    char *text = http->easy_escape(http->handle, path, 0);
    if (!text) return FAIL_MEMORY(err);
    for (char *slash = text; (slash = strstr(slash, "%2F"));) {
        memmove(slash, slash + 2, strlen(slash + 2) + 1);
        *slash = '/';
    }
    const QuernStatus status = qn_path(escaped, err, "%s", text);
    http->free(text);
    return status;
}
