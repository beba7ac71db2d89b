/* Loading libcurl, making one request with it, and reading the headers that ask for a wait. */
#include "hub/http.h"

#include <curl/curl.h>
#include <dlfcn.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "base/file.h"
#include "base/os.h"
#include "config.h"

// clang-format off
#define CURL_FUNCTIONS(X) \
    X(easy_init) X(easy_cleanup) X(easy_reset) X(easy_setopt) X(easy_getinfo) X(easy_perform) \
    X(easy_strerror) X(easy_escape) X(free) X(getdate)
// clang-format on

struct Http {
    CURL *handle;
#define DECLARE(name) __typeof__(curl_##name) *(name);
    CURL_FUNCTIONS(DECLARE)
};

typedef struct Transfer {
    Http *http;
    const HttpRequest *request;
    HttpReply *reply;
    const char *what;
    uint64_t received;
    QuernStatus status; /* of the body callback */
    QuernError *err;
} Transfer;

static bool load_curl(Http *http) {
    /* Never closed: the TLS libraries behind it leave exit handlers. */
    void *library = qn_os_open_library("curl", 4);
    if (!library) library = qn_os_open_library("curl-gnutls", 4);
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

static void keep_header(HttpReply *reply, const char *name, const char *value) {
    const struct {
        const char *name;
        char *value;
    } kept[] = {
        {"content-range", reply->content_range}, {"date", reply->date},
        {"retry-after", reply->retry_after},     {"ratelimit", reply->rate_limit},
        {"x-error-code", reply->error_code},     {"x-error-message", reply->error_message},
    };
    for (size_t i = 0; i < COUNT(kept); i++)
        if (!strcasecmp(name, kept[i].name)) snprintf(kept[i].value, MAX_HEADER_VALUE, "%s", value);
}

static size_t on_header(char *data, size_t one, size_t size, void *user) {
    const Transfer *t = user;
    char line[512], name[64], value[MAX_HEADER_VALUE];
    snprintf(line, sizeof(line), "%.*s", (int)MIN(size, sizeof(line) - 1), data);
    if (!strncmp(line, "HTTP/", 5)) {
        *t->reply = (HttpReply){0};
    } else if (sscanf(line, "%63[^:]: %255[^\r\n]", name, value) == 2) {
        keep_header(t->reply, name, value);
        if (t->request->header) t->request->header(t->request->user, name, value);
    }
    return one * size;
}

static bool starts_where_asked(const Transfer *t) {
    const char *range = t->reply->content_range;
    return !strncasecmp(range, "bytes ", 6) && strtoull(range + 6, NULL, 10) == t->request->offset;
}

static size_t on_body(char *data, size_t one, size_t size, void *user) {
    Transfer *t = user;
    long code = 0;
    t->http->easy_getinfo(t->http->handle, CURLINFO_RESPONSE_CODE, &code);
    if (code != 200 && code != 206) return 0;
    if (code == 206 && !starts_where_asked(t)) {
        t->status = FAIL(t->err, QUERN_ERR_IO, "%s: the server sent another range", t->what);
        return 0;
    }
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

    /* The curl program reads these, but the library does not. */
    const char *bundle = getenv("CURL_CA_BUNDLE"), *folder = getenv("SSL_CERT_DIR");
    if (!bundle || !*bundle) bundle = getenv("SSL_CERT_FILE");
    if (bundle && *bundle) SET(CAINFO, bundle);
    if (folder && *folder) SET(CAPATH, folder);
}

QuernStatus qn_http_request(Http *http, const HttpRequest *request, HttpReply *reply,
                            const char *what, QuernError *err) {
    Transfer transfer = {http, request, reply, what, .err = err};
    char why[CURL_ERROR_SIZE] = "", range[48];
    snprintf(range, sizeof(range), "%" PRIu64 "-%" PRIu64, request->offset,
             request->offset + request->length - 1);
    *reply = (HttpReply){0};
    set_defaults(http);
    /* A stalled transfer ends; a slow one does not. */
    SET(CONNECTTIMEOUT, (long)request->timeout);
    SET(LOW_SPEED_LIMIT, 1L);
    SET(LOW_SPEED_TIME, (long)request->timeout);
    SET(URL, request->url);
#if CURL_AT_LEAST_VERSION(7, 85, 0)
    SET(REDIR_PROTOCOLS_STR, strncasecmp(request->url, "https:", 6) ? "http,https" : "https");
#endif
    SET(NOBODY, (long)!request->body);
    SET(RANGE, request->length ? range : NULL);
    SET(XOAUTH2_BEARER, request->token);
    if (request->token) SET(HTTPAUTH, CURLAUTH_BEARER);
    SET(HEADERFUNCTION, on_header);
    SET(HEADERDATA, &transfer);
    SET(WRITEFUNCTION, on_body);
    SET(WRITEDATA, &transfer);
    SET(ERRORBUFFER, why);
    const CURLcode result = http->easy_perform(http->handle);
    SET(ERRORBUFFER, NULL);

    http->easy_getinfo(http->handle, CURLINFO_RESPONSE_CODE, &reply->code);
    TRY(transfer.status);
    if (!result || result == CURLE_WRITE_ERROR) return QUERN_OK; /* we declined an error page */
    return FAIL(err, QUERN_ERR_IO, "%s: %s", what, *why ? why : http->easy_strerror(result));
}

static long seconds_in(const char *text) {
    return *text >= '0' && *text <= '9' ? strtol(text, NULL, 10) : -1;
}

/* A date is taken by the server's clock, which may not be ours. */
static long retry_after(Http *http, const HttpReply *reply) {
    const char *value = reply->retry_after;
    if (!value[strspn(value, "0123456789. \t")]) return seconds_in(value);
    const time_t then = http->getdate(value, NULL), now = http->getdate(reply->date, NULL);
    return then < 0 ? -1 : MAX(then - (now < 0 ? time(NULL) : now), 0);
}

/* Each quota is "NAME";r=REMAINING;t=SECONDS, with commas between them. Only a spent one counts. */
static long quota_reset(const HttpReply *reply) {
    char text[MAX_HEADER_VALUE], *quotas = text;
    memcpy(text, reply->rate_limit, sizeof(text));
    long longest = -1;
    for (char *quota; (quota = strsep(&quotas, ","));) {
        long remaining = -1, seconds = -1;
        for (const char *field; (field = strsep(&quota, ";"));) {
            char name, digits[32];
            if (sscanf(field, " %c = %31[0-9]", &name, digits) != 2) continue;
            if (name == 'r') remaining = seconds_in(digits);
            if (name == 't') seconds = seconds_in(digits);
        }
        /* One more, since the time that is left was rounded to seconds. */
        if (!remaining && seconds >= 0) longest = MAX(longest, MIN(seconds, INT32_MAX) + 1);
    }
    return longest;
}

long qn_http_delay(Http *http, const HttpReply *reply) {
    const long asked = retry_after(http, reply), reset = quota_reset(reply);
    return MAX(asked, reset);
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
