#include "escape.h"

#include <ctype.h>
#include <string.h>
#include <utf8proc.h>

#define REPLACEMENT "\xef\xbf\xbd"

/* What goes in the place of the character at `at`, or NULL if it may stand. */
static const char *substitute(const char *text, const char *at, int32_t c, Syntax syntax) {
    const bool control = c < 0x20 || c == 0x7f || c == 0xfffe || c == 0xffff;
    switch (syntax) {
    case SYNTAX_CSV: return c == '"' ? "\"\"" : NULL;
    case SYNTAX_SQL: return c == '\'' ? "''" : NULL;
    case SYNTAX_XML:
        return control    ? REPLACEMENT
               : c == '&' ? "&amp;"
               : c == '<' ? "&lt;"
               : c == '>' ? "&gt;"
                          : NULL;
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
    int count = 0;
    for (const char *at = text; *at; count++) {
        int32_t c;
        const utf8proc_ssize_t size = utf8proc_iterate((const uint8_t *)at, -1, &c);
        const char *instead = size < 0 ? REPLACEMENT : substitute(text, at, c, syntax);
        const bool prefix = instead && *instead == '\\';
        if (out && instead) fputs(instead, out);
        if (out && (!instead || prefix)) fwrite(at, 1, (size_t)size, out);
        count += prefix;
        at += size < 0 ? 1 : size;
    }
    return count;
}
