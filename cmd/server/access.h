/* Who may call: API keys, and the names that keep web pages out. */
#pragma once

#include "base/buffer.h"
#include "cli/tool.h"

enum { MAX_KEY_SIZE = 512, NO_KEY = -1 };

/* Each buffer holds terminated strings; a key takes MAX_KEY_SIZE + 1 bytes, however long it is. */
typedef struct Access {
    Buffer keys, origins, hosts;
} Access;

/* Each takes a list parted by commas, as an option's callback. */
OptionCall access_add_keys, access_add_origins, access_add_hosts;

/* One key on each line. */
QuernStatus access_read_keys(Access *access, const char *path, QuernError *err);

void access_free(Access *access);

/* Takes the values of Authorization and X-Api-Key, or NULL, and gives the number of the key: 0 if
 * the server has none, and NO_KEY if neither is one. Its time depends on no key of ours. */
int32_t access_find_key(const Access *access, const char *authorization, const char *api_key);

size_t access_key_count(const Access *access);
const char *access_key(const Access *access, int32_t number);

bool access_allows_origin(const Access *access, const char *origin);

/* Whether a Host header has a name that no stranger can point at this machine. */
bool access_allows_host(const Access *access, const char *host);
