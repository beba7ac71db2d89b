/* The environment, read as huggingface_hub reads it, so that both find the same cache and token.
 * The one difference is that an empty variable counts as unset. */
#include <ctype.h>
#include <errno.h>
#include <pwd.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "hub/internal.h"

enum { DEFAULT_TIMEOUT = 30, MAX_TIMEOUT = 86400 };

static const char *setting(const char *variable) {
    const char *value = getenv(variable);
    return value && *value ? value : NULL;
}

static const char *first_set(const char *variable, const char *older) {
    return setting(variable) ? variable : older;
}

bool qn_hub_flag(const char *variable) {
    static const char *const yes[] = {"1", "on", "yes", "true"};
    const char *value = setting(variable);
    for (size_t i = 0; value && i < COUNT(yes); i++)
        if (!strcasecmp(value, yes[i])) return true;
    return false;
}

bool qn_hub_told_offline(const char **variable) {
    *variable = first_set("HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE");
    return qn_hub_flag(*variable);
}

/* Paths */

/* An empty name means this user. NULL if there is no such home. */
static const char *home_of(const char *user) {
    if (!*user && setting("HOME")) return setting("HOME");
    const struct passwd *entry = *user ? getpwnam(user) : getpwuid(getuid());
    return entry ? entry->pw_dir : NULL;
}

static QuernStatus expand_user(char *path, const char *text, QuernError *err) {
    if (*text != '~') return qn_path(path, err, "%s", text);
    const char *rest = text + strcspn(text, "/");
    char user[PATH_MAX];
    TRY(qn_path(user, err, "%.*s", (int)(rest - text - 1), text + 1));
    const char *home = home_of(user);
    if (!home && !*user)
        return FAIL(err, QUERN_ERR_IO, "the hub cache: neither HF_HOME nor HOME is set");
    if (!home) return qn_path(path, err, "%s", text);
    size_t length = strlen(home);
    while (length && home[length - 1] == '/') length--;
    return qn_path(path, err, "%.*s%s", (int)length, home, length || *rest ? rest : "/");
}

/* Takes one character, or one reference to a variable, and returns the text that stands for it. */
static Text take_piece(const char **at) {
    const char *start = *at, *name = start + 1, *end = name;
    *at = start + 1;
    if (*start != '$') return (Text){start, 1};
    if (*name == '{' && strchr(name, '}')) {
        end = strchr(++name, '}');
        *at = end + 1;
    } else {
        while (isalnum((uint8_t)*end) || *end == '_') end++;
        *at = end;
    }
    char variable[PATH_MAX];
    snprintf(variable, sizeof(variable), "%.*s", (int)(end - name), name);
    const char *value = getenv(variable);
    return value ? text_of(value) : (Text){start, *at - start};
}

QuernStatus qn_hub_expand(char *path, const char *text, QuernError *err) {
    char with_home[PATH_MAX];
    TRY(expand_user(with_home, text, err));
    size_t length = 0;
    for (const char *at = with_home; *at;) {
        const Text piece = take_piece(&at);
        if (piece.size >= PATH_MAX - length) {
            errno = ENAMETOOLONG;
            return FAIL_ERRNO(err, "%.80s", text);
        }
        memcpy(path + length, piece.data, piece.size);
        length += piece.size;
    }
    path[length] = '\0';
    return QUERN_OK;
}

static QuernStatus expand_within(char *path, const char *folder, const char *name,
                                 QuernError *err) {
    char joined[PATH_MAX];
    const char *slash = !*folder || text_ends(text_of(folder), TEXT("/")) ? "" : "/";
    TRY(qn_path(joined, err, "%s%s%s", folder, slash, name));
    return qn_hub_expand(path, joined, err);
}

/* A variable's path, which is by default `name` within HF_HOME. */
static QuernStatus path_setting(char *path, const char *variable, const char *name,
                                QuernError *err) {
    if (setting(variable)) return qn_hub_expand(path, setting(variable), err);
    char home[PATH_MAX];
    const char *caches = setting("XDG_CACHE_HOME");
    TRY(setting("HF_HOME") ? qn_hub_expand(home, setting("HF_HOME"), err)
                           : expand_within(home, caches ? caches : "~/.cache", "huggingface", err));
    return expand_within(path, home, name, err);
}

QuernStatus qn_hub_cache(char *path, QuernError *err) {
    return path_setting(path, first_set("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"), "hub", err);
}

/* The token */

static Text trimmed(Text text) {
    while (text.size && isspace((uint8_t)text.data[text.size - 1])) text.size--;
    while (text.size && isspace((uint8_t)*text.data)) text = (Text){text.data + 1, text.size - 1};
    return text;
}

/* Line ends go wherever they stand, so that none can start another header. No message may quote
 * the text. */
static QuernStatus take_token(HubAccess *a, Text text, QuernError *err) {
    if (text.size > MAX_TOKEN)
        return FAIL(err, QUERN_ERR_FORMAT, "%s: is no token: it has more than %d bytes",
                    a->token_source, MAX_TOKEN);
    text = trimmed(without_bom(text));
    size_t length = 0;
    for (size_t i = 0; i < text.size; i++) {
        const char c = text.data[i];
        if (c == '\r' || c == '\n') continue;
        if (c < ' ' || c > '~')
            return FAIL(err, QUERN_ERR_FORMAT, "%s: is no token: it is not plain ASCII text",
                        a->token_source);
        a->token[length++] = c;
    }
    a->token[length] = '\0';
    return QUERN_OK;
}

static QuernStatus read_token(Repo *repo, QuernError *err) {
    HubAccess *a = &repo->access;
    if (repo->params->token && *repo->params->token) {
        TRY(qn_path(a->token_source, err, "--hf-token"));
        return take_token(a, text_of(repo->params->token), err);
    }
    a->token_withheld = qn_hub_flag("HF_HUB_DISABLE_IMPLICIT_TOKEN");
    if (a->token_withheld) return QUERN_OK;
    const char *variable = first_set("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN");
    TRY(qn_path(a->token_source, err, "%s", variable));
    if (setting(variable)) TRY(take_token(a, text_of(setting(variable)), err));
    if (*a->token || path_setting(a->token_source, "HF_TOKEN_PATH", "token", NULL)) return QUERN_OK;

    char saved[MAX_TOKEN + 1];
    FILE *file = fopen(a->token_source, "re");
    const size_t size = file ? fread(saved, 1, sizeof(saved), file) : 0;
    /* A shared HF_HOME may hold another user's token, and public models need none. */
    if (file ? ferror(file) : errno != ENOENT && errno != ENOTDIR)
        qn_hub_warn(repo, "%s: %s, so no token is sent", a->token_source, strerror(errno));
    if (file) fclose(file);
    return take_token(a, (Text){saved, size}, err);
}

/* The connection */

static QuernStatus read_endpoint(HubAccess *a, QuernError *err) {
    const char *url = setting("HF_ENDPOINT") ? setting("HF_ENDPOINT") : "https://huggingface.co";
    if (strncasecmp(url, "https://", 8) != 0 && strncasecmp(url, "http://", 7) != 0)
        return FAIL(err, QUERN_ERR_IO, "HF_ENDPOINT: does not start with https:// or http://");
    const char *authority = strstr(url, "//") + 2;
    const char *at_sign = text_find_last((Text){authority, strcspn(authority, "/")}, '@');
    const char *host = at_sign ? at_sign + 1 : authority;
    size_t length = strlen(host);
    while (length && host[length - 1] == '/') length--;
    if (!length || strlen(url) >= PATH_MAX / 2)
        return FAIL(err, QUERN_ERR_IO, "HF_ENDPOINT: %s", length ? "is too long" : "has no host");
    TRY(qn_path(a->login, err, "%.*s", (int)(host - authority), authority));
    return qn_path(a->endpoint, err, "%.*s%.*s", (int)(authority - url), url, (int)length, host);
}

static QuernStatus read_timeout(int *seconds, const char *variable, QuernError *err) {
    const char *value = setting(variable) ? setting(variable) : "0";
    char *end;
    const long number = strtol(value, &end, 10);
    if (end == value || trimmed(text_of(end)).size || number < 0)
        return FAIL(err, QUERN_ERR_IO, "%s: '%s' is not a whole number of seconds", variable,
                    value);
    *seconds = number ? (int)MIN(number, MAX_TIMEOUT) : DEFAULT_TIMEOUT;
    return QUERN_OK;
}

QuernStatus qn_hub_read_access(Repo *repo, QuernError *err) {
    HubAccess *a = &repo->access;
    TRY(read_endpoint(a, err));
    TRY(read_timeout(&a->metadata_timeout, "HF_HUB_ETAG_TIMEOUT", err));
    TRY(read_timeout(&a->download_timeout, "HF_HUB_DOWNLOAD_TIMEOUT", err));
    return read_token(repo, err);
}
