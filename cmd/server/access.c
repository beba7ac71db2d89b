#include "access.h"

#include <arpa/inet.h>
#include <ctype.h>
#include <stdlib.h>
#include <strings.h>

#include "common/input.h"
#include "tokenizer/tokens.h"

enum { KEY_BYTES = MAX_KEY_SIZE + 1, MAX_KEY_FILE = 1 << 20, MAX_NAME = 256 };

typedef QuernStatus AddItem(Access *access, Text item, QuernError *err);

/* Takes the text up to the next separator, without the white space around it. */
static Text next_item(Text *rest, char separator) {
    const char *end = memchr(rest->data, separator, rest->size);
    Text item = {rest->data, end ? (size_t)(end - rest->data) : rest->size};
    *rest = end ? (Text){end + 1, rest->size - item.size - 1} : (Text){0};
    while (item.size && isspace((uint8_t)*item.data)) item.data++, item.size--;
    while (item.size && isspace((uint8_t)item.data[item.size - 1])) item.size--;
    return item;
}

/* An empty item is refused: a variable that was not set must not open the server to everyone. */
static QuernStatus add_list(Access *access, const char *list, AddItem *add, QuernError *err) {
    for (Text rest = text_of(list); rest.data;) {
        const Text item = next_item(&rest, ',');
        if (!item.size) return FAIL(err, QUERN_ERR_ARGUMENT, "an item is empty");
        TRY(add(access, item, err));
    }
    return QUERN_OK;
}

static QuernStatus add_key(Access *access, Text key, QuernError *err) {
    if (key.size > MAX_KEY_SIZE)
        return FAIL(err, QUERN_ERR_ARGUMENT, "a key has over %d bytes", MAX_KEY_SIZE);
    for (size_t i = 0; i < key.size; i++)
        if (!isprint((uint8_t)key.data[i]))
            return FAIL(err, QUERN_ERR_ARGUMENT, "a key must be printable ASCII");
    char padded[KEY_BYTES] = {0};
    memcpy(padded, key.data, key.size);
    buffer_add(&access->keys, padded, sizeof(padded));
    return access->keys.failed ? FAIL_MEMORY(err) : QUERN_OK;
}

static QuernStatus add_name(Buffer *names, Text name, QuernError *err) {
    buffer_add(names, name.data, name.size);
    buffer_add(names, "", 1);
    return names->failed ? FAIL_MEMORY(err) : QUERN_OK;
}

static QuernStatus add_origin(Access *access, Text origin, QuernError *err) {
    if (text_ends(origin, TEXT("/"))) origin.size--;
    if (!memmem(origin.data, origin.size, "://", 3) && !text_equal(origin, TEXT("*")) &&
        !text_equal(origin, TEXT("localhost")) && !text_equal(origin, TEXT("null")))
        return FAIL(err, QUERN_ERR_ARGUMENT, "'%.*s' is not an origin, such as https://example.org",
                    (int)MIN(origin.size, MAX_NAME), origin.data);
    return add_name(&access->origins, origin, err);
}

static QuernStatus add_host(Access *access, Text host, QuernError *err) {
    if (memchr(host.data, ':', host.size))
        return FAIL(err, QUERN_ERR_ARGUMENT, "give a name alone, with no scheme or port");
    return add_name(&access->hosts, host, err);
}

QuernStatus access_add_keys(void *access, const char *list, QuernError *err) {
    return add_list(access, list, add_key, err);
}

QuernStatus access_add_origins(void *access, const char *list, QuernError *err) {
    return add_list(access, list, add_origin, err);
}

QuernStatus access_add_hosts(void *access, const char *list, QuernError *err) {
    return add_list(access, list, add_host, err);
}

static QuernStatus add_key_lines(Access *access, Text rest, QuernError *err) {
    const size_t before = access->keys.size;
    while (rest.data) {
        const Text line = next_item(&rest, '\n');
        if (line.size && *line.data != '#') TRY(add_key(access, line, err));
    }
    return access->keys.size > before ? QUERN_OK : FAIL(err, QUERN_ERR_FORMAT, "holds no key");
}

QuernStatus access_read_keys(Access *access, const char *path, QuernError *err) {
    if (!*path) return FAIL(err, QUERN_ERR_ARGUMENT, "the name of the API key file is empty");
    TextInput input;
    TRY(input_open(&input, path, err));
    char *text = NULL;
    size_t size;
    QuernStatus status = input_read_settings(&input, MAX_KEY_FILE, &text, &size, err);
    if (!status && (status = add_key_lines(access, (Text){text, size}, err)))
        qn_error_prefix(err, input.name);
    input_close(&input);
    free(text);
    return status;
}

void access_free(Access *access) {
    free(access->keys.data);
    free(access->origins.data);
    free(access->hosts.data);
}

size_t access_key_count(const Access *access) {
    return access->keys.size / KEY_BYTES;
}

const char *access_key(const Access *access, int32_t number) {
    return (const char *)access->keys.data + (size_t)number * KEY_BYTES;
}

/* Compares every byte of every key, padding included. */
static int32_t find_key(const Access *access, const char *offered) {
    if (!offered || strlen(offered) > MAX_KEY_SIZE) return NO_KEY;
    char padded[KEY_BYTES] = {0};
    memcpy(padded, offered, strlen(offered) + 1);
    int32_t found = NO_KEY;
    for (int32_t number = (int32_t)access_key_count(access); number-- > 0;) {
        const char *key = access_key(access, number);
        volatile uint8_t difference = 0;
        for (size_t i = 0; i < KEY_BYTES; i++) difference |= padded[i] ^ key[i];
        if (!difference) found = number;
    }
    return found;
}

int32_t access_find_key(const Access *access, const char *authorization, const char *api_key) {
    if (!access->keys.size) return 0;
    if (authorization && !strncasecmp(authorization, "Bearer ", 7))
        authorization += 7 + strspn(authorization + 7, " ");
    const int32_t found = find_key(access, authorization);
    return found == NO_KEY ? find_key(access, api_key) : found;
}

static bool is_listed(Buffer names, const char *name) {
    for (size_t at = 0; at < names.size; at += strlen((char *)names.data + at) + 1)
        if (!strcasecmp((char *)names.data + at, name)) return true;
    return false;
}

/* The name in "name:port" or "[address]:port"; empty if there is anything else. */
static void host_name(char name[MAX_NAME], const char *host) {
    const bool bracketed = *host == '[';
    if (bracketed) host++;
    const size_t size = strcspn(host, bracketed ? "]" : ":");
    const char *rest = host + size;
    if (bracketed && *rest) rest++;
    if (*rest == ':') rest += 1 + strspn(rest + 1, "0123456789");
    const bool is_valid = !*rest && size < MAX_NAME;
    snprintf(name, MAX_NAME, "%.*s", is_valid ? (int)size : 0, host);
}

bool access_allows_origin(const Access *access, const char *origin) {
    if (is_listed(access->origins, "*")) return true;
    const char *host = strstr(origin, "://");
    if (!host) return !strcmp(origin, "null") && is_listed(access->origins, origin);
    char name[MAX_NAME];
    host_name(name, host + 3);
    const bool local =
        !strcmp(name, "localhost") || !strcmp(name, "127.0.0.1") || !strcmp(name, "::1");
    return is_listed(access->origins, origin) || (local && is_listed(access->origins, "localhost"));
}

bool access_allows_host(const Access *access, const char *host) {
    char name[MAX_NAME];
    struct in6_addr address;
    host_name(name, host);
    return inet_pton(AF_INET, name, &address) == 1 || inet_pton(AF_INET6, name, &address) == 1 ||
           !strcasecmp(name, "localhost") || is_listed(access->hosts, name) ||
           is_listed(access->hosts, "*");
}
