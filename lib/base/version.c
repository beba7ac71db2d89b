#include "config.h"
#include "quern.h"

const char *quern_version(void) {
    return QN_VERSION;
}
