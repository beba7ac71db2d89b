#include "svg.h"

#include <math.h>

#include "cli/escape.h"

static const char style[] =
    "text{font-family:system-ui,'Segoe "
    "UI',Helvetica,Arial,sans-serif;font-size:12px;fill:#1f2328}\n"
    ".title{font-size:16px;font-weight:600} .value{font-weight:600} .soft{fill:#59636e}\n"
    ".card{fill:#fff;stroke:#d1d9e0} .grid{stroke:#e4e8ec} .ink{stroke:#59636e}\n"
    "@media (prefers-color-scheme:dark){text{fill:#f0f6fc} .soft{fill:#9198a1}\n"
    ".card{fill:#0d1117;stroke:#3d444d} .grid{stroke:#262c36} .ink{stroke:#d1d7e0}}\n";

void svg_begin(FILE *out, int width, size_t height) {
    fprintf(
        out,
        "<svg xmlns='http://www.w3.org/2000/svg' width='%d' height='%zu' viewBox='0 0 %d %zu'>\n"
        "<style>\n%s</style>\n<rect class='card' x='.5' y='.5' width='%d' height='%zu' rx='8'/>\n",
        width, height, width, height, style, width - 1, height - 1);
}

double svg_text_width(const char *text) {
    return 6.7 * write_escaped(NULL, text, SYNTAX_XML);
}

void svg_text(FILE *out, double x, double y, double room, const char *attributes,
              const char *text) {
    if (!*text) return;
    fprintf(out, "<text x='%.1f' y='%.1f' %s", x, y, attributes);
    if (room && svg_text_width(text) > room)
        fprintf(out, " style='font-size:%.1fpx'", 12 * room / svg_text_width(text));
    fputc('>', out);
    write_escaped(out, text, SYNTAX_XML);
    fputs("</text>\n", out);
}

double svg_round_step(double least) {
    const double power = pow(10, floor(log10(least))), digit = least / power;
    return power * (digit <= 1 ? 1 : digit <= 2 ? 2 : digit <= 5 ? 5 : 10);
}
