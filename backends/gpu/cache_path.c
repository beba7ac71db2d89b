/* Where what is learnt about devices is kept between runs. */
#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "base/file.h"
#include "graph/devices.h"

static QuernStatus make_parents(char *path, QuernError *err) {
    for (char *slash = path; (slash = strchr(slash + 1, '/')); *slash = '/') {
        *slash = '\0';
        if (mkdir(path, 0700) && errno != EEXIST) return FAIL_ERRNO(err, "%s", path);
    }
    return QUERN_OK;
}

QuernStatus qn_device_cache_path(char *path, const char *name, bool make_folders, QuernError *err) {
    const char *caches = getenv("XDG_CACHE_HOME"), *home = getenv("HOME");
    /* The XDG specification says to ignore a relative path. */
    if (caches && *caches == '/')
        TRY(qn_path(path, err, "%s/quern/%s", caches, name));
    else if (home && *home)
        TRY(qn_path(path, err, "%s/.cache/quern/%s", home, name));
    else
        return FAIL(err, QUERN_ERR_IO, "the cache folder: neither XDG_CACHE_HOME nor HOME is set");
    return make_folders ? make_parents(path, err) : QUERN_OK;
}
