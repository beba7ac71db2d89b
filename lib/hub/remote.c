/* Talking to the hub: requests, their refusals and retries, and the listing of a repository. */
#include "config.h"
#include "hub/internal.h"

#if QN_HAVE_CURL

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* For one request. The hub's quotas come back every five minutes. */
enum { MAX_RETRIES = 5, MAX_BACKOFF_SECONDS = 8, MAX_WAIT_SECONDS = 600 };

static bool is_busy(long code) {
    /* 501 and 505 say that the server will never do it. */
    return code == 408 || code == 429 || (code / 100 == 5 && code != 501 && code != 505);
}

static bool is_gated(const Repo *repo, const HttpReply *reply) {
    return !strcmp(reply->error_code, "GatedRepo") ||
           (repo->gated && (reply->code == 401 || reply->code == 403));
}

static bool rejects_token(const Repo *repo, const HttpReply *reply) {
    return *repo->access.token && reply->code == 401 &&
           strstr(reply->error_message, "Invalid credentials");
}

/* In our own words, since a server's may quote the token. */
static const char *reason(const Repo *repo, const HttpReply *reply) {
    if (rejects_token(repo, reply)) return "the token is not valid";
    if (is_gated(repo, reply)) return "the model is gated";
    if (!strcmp(reply->error_code, "RevisionNotFound")) return "there is no main branch";
    if (strstr(reply->error_message, "resource is disabled")) return "the hub has disabled it";
    if (reply->code == 401 || reply->code == 403) return "access denied";
    if (reply->code == 404) return "not found";
    if (reply->code == 429) return "too many requests";
    return is_busy(reply->code) ? "the server is failing" : "the request failed";
}

static void advise(const Repo *repo, const HttpReply *reply, QuernError *err) {
    const HubAccess *a = &repo->access;
    const char *get_token = a->token_withheld ? "unset HF_HUB_DISABLE_IMPLICIT_TOKEN"
                                              : "set HF_TOKEN to a token of yours";
    const bool denied = reply->code == 401 || reply->code == 403 || reply->code == 404;
    if (rejects_token(repo, reply))
        qn_error_hint(err, "replace the token in %s", a->token_source);
    else if (is_gated(repo, reply) && *a->token)
        qn_error_hint(err, "ask for access at %s/%s, and let the token in %s read gated models",
                      a->endpoint, repo->id, a->token_source);
    else if (is_gated(repo, reply))
        qn_error_hint(err, "ask for access at %s/%s, and %s", a->endpoint, repo->id, get_token);
    else if (reply->code == 429 && !*a->token)
        qn_error_hint(err, "try again later; for a larger quota, %s", get_token);
    else if (is_busy(reply->code))
        qn_error_hint(err, "try again later");
    else if (denied && !repo->online && *a->token) /* once it is listed, the name was right */
        qn_error_hint(err, "check the name, and that the token in %s may read it", a->token_source);
    else if (denied && !repo->online)
        qn_error_hint(err, "check the name; for a private model, %s", get_token);
}

QuernStatus qn_hub_ask(Repo *repo, HttpRequest request, const char *what, QuernError *err) {
    const HubAccess *a = &repo->access;
    const char *shown = request.url, *host = strstr(shown, "//") + 2;
    char url[2 * PATH_MAX];
    snprintf(url, sizeof(url), "%.*s%s%s", (int)(host - shown), shown, a->login, host);
    request.url = url;
    request.token = *a->token ? a->token : NULL;

    long waited = 0;
    for (int retries = 0;; retries++) {
        HttpReply reply;
        TRY(qn_http_request(repo->http, &request, &reply, shown, err));
        if (reply.code == 200 || reply.code == 206) return QUERN_OK;
        char cause[sizeof(err->message)];
        snprintf(cause, sizeof(cause), "%.500s: %s (HTTP %ld from %.400s)", what,
                 reason(repo, &reply), reply.code, a->endpoint);

        const bool may_retry = is_busy(reply.code) && !repo->has_fallback && retries < MAX_RETRIES;
        long delay = qn_http_delay(repo->http, &reply);
        if (delay < 0) delay = MIN(1 << retries, MAX_BACKOFF_SECONDS);
        if (!may_retry || delay > MAX_WAIT_SECONDS - waited) {
            if (may_retry)
                qn_error_set(err, QUERN_ERR_IO, "%s, and it asks for a wait of %ld s", cause,
                             delay);
            else
                qn_error_set(err, QUERN_ERR_IO, "%s", cause);
            advise(repo, &reply, err);
            return QUERN_ERR_IO;
        }
        qn_hub_warn(repo, "%s; retry %d of %d in %ld s", cause, retries + 1, MAX_RETRIES, delay);
        sleep((unsigned)delay);
        waited += delay;
    }
}

typedef struct Page {
    char *text;
    size_t size, capacity;
} Page;

static QuernStatus take_page(void *user, uint64_t at, const void *data, size_t size,
                             QuernError *err) {
    Page *page = user;
    page->size = at + size;
    if (page->size > JSON_MAX_BYTES)
        return FAIL(err, QUERN_ERR_FORMAT, "the hub's reply: is over %d bytes", JSON_MAX_BYTES);
    if (page->size >= page->capacity) {
        char *text = realloc(page->text, page->capacity = 2 * page->size + 1);
        if (!text) return FAIL_MEMORY(err);
        page->text = text;
    }
    memcpy(page->text + at, data, size);
    return QUERN_OK;
}

static QuernStatus read_listing(Repo *repo, const json_t *info, const char *url, QuernError *err) {
    const char *commit = json_string_value(json_object_get(info, "sha"));
    if (!commit || !qn_is_hex(commit, COMMIT_DIGITS))
        return FAIL(err, QUERN_ERR_FORMAT, "%s: the reply names no commit", url);
    memcpy(repo->commit, commit, sizeof(repo->commit));
    const json_t *gated = json_object_get(info, "gated"); /* false, "auto" or "manual" */
    repo->gated = json_is_string(gated) || json_is_true(gated);
    const json_t *siblings = json_object_get(info, "siblings");
    for (size_t i = 0; i < json_array_size(siblings); i++) {
        const char *name =
            json_string_value(json_object_get(json_array_get(siblings, i), "rfilename"));
        if (name && json_object_set_new(repo->files, name, json_null())) return FAIL_MEMORY(err);
    }
    return QUERN_OK;
}

QuernStatus qn_hub_list(Repo *repo, QuernError *err) {
    char url[PATH_MAX];
    TRY(qn_hub_read_access(repo, err));
    TRY(qn_http_open(&repo->http, err));
    TRY(qn_path(url, err, "%s/api/models/%s/revision/main", repo->access.endpoint, repo->id));
    Page page = {0};
    json_t *info = NULL;
    const HttpRequest request = {url, .timeout = repo->access.metadata_timeout, .body = take_page,
                                 .user = &page};
    QuernStatus status = qn_hub_ask(repo, request, repo->id, err);
    if (!status) status = qn_json_parse(&info, page.text, page.size, url, err);
    if (!status) status = read_listing(repo, info, url, err);
    json_decref(info);
    free(page.text);
    return status;
}

void qn_hub_disconnect(Repo *repo) {
    qn_http_close(repo->http);
}

#else

QuernStatus qn_hub_list(Repo *repo, QuernError *err) {
    return qn_hub_download(repo, NULL, err);
}

QuernStatus qn_hub_download(Repo *repo, json_t *names, QuernError *err) {
    (void)names;
    qn_error_set(err, QUERN_ERR_UNSUPPORTED, "%s: this build of quern cannot download", repo->id);
    qn_error_hint(err, "install the headers of libcurl and Nettle, and build it again");
    return QUERN_ERR_UNSUPPORTED;
}

void qn_hub_disconnect(Repo *repo) {
    (void)repo;
}

#endif
