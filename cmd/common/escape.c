#include "common/escape.h"

#include <ctype.h>
#include <stdlib.h>

size_t unescape(char *text, size_t size) {
    static const char meanings[256] = {
        ['n'] = '\n', ['r'] = '\r', ['t'] = '\t', ['\''] = '\'', ['"'] = '"', ['\\'] = '\\'};
    const unsigned char *in = (const unsigned char *)text, *end = in + size;
    char *out = text;
    while (in < end) {
        if (*in == '\\' && end - in > 1 && meanings[in[1]]) {
            *out++ = meanings[in[1]];
            in += 2;
        } else if (*in == '\\' && end - in > 3 && in[1] == 'x' && isxdigit(in[2]) &&
                   isxdigit(in[3])) {
            *out++ = (char)strtol((char[]){(char)in[2], (char)in[3], 0}, NULL, 16);
            in += 4;
        } else {
            *out++ = (char)*in++;
        }
    }
    return out - text;
}
