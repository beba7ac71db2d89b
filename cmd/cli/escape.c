/* Backslash escapes in arguments, and the escapes of CSV, SQL, Markdown and XML. */
#include "cli/escape.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
#include <utf8proc.h>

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

#define REPLACEMENT "\xef\xbf\xbd"

/* What goes in the place of the character at `at`, or NULL if it may stand. */
static const char *substitute(const char *text, const char *at, int32_t c, Syntax syntax,
                              bool on_terminal) {
    const bool control = utf8proc_category(c) == UTF8PROC_CATEGORY_CC || c == 0xfffe || c == 0xffff;
    if (control && on_terminal) return REPLACEMENT;
    switch (syntax) {
    case SYNTAX_CSV: return c == '"' ? "\"\"" : NULL;
    case SYNTAX_SQL: return c == '\'' ? "''" : NULL;
    case SYNTAX_XML:
        if (control) return REPLACEMENT;
        if (c == '&') return "&amp;";
        if (c == '<') return "&lt;";
        return c == '>' ? "&gt;" : NULL;
    case SYNTAX_MARKDOWN:
        if (control) return REPLACEMENT;
        /* Inside a word, as in Q4_K, an underscore means nothing. */
        if (c == '_' && at > text && isalnum((unsigned char)at[-1]) &&
            isalnum((unsigned char)at[1]))
            return NULL;
        return c < 0x80 && strchr("\\|*_`~[]<&", c) ? "\\" : NULL;
    }
    return NULL;
}

int write_escaped(FILE *out, const char *text, Syntax syntax) {
    const bool on_terminal = out && isatty(fileno(out));
    int count = 0;
    for (const char *at = text; *at; count++) {
        int32_t c;
        const utf8proc_ssize_t size = utf8proc_iterate((const uint8_t *)at, -1, &c);
        const char *instead = size < 0 ? REPLACEMENT : substitute(text, at, c, syntax, on_terminal);
        const bool prefix = instead && *instead == '\\';
        if (out && instead) fputs(instead, out);
        if (out && (!instead || prefix)) fwrite(at, 1, (size_t)size, out);
        if (prefix) count++;
        at += size < 0 ? 1 : size;
    }
    return count;
}
