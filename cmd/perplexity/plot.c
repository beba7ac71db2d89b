#include "plot.h"

#include <math.h>
#include <stdlib.h>
#include <utf8proc.h>

#include "cli/escape.h"
#include "harness/svg.h"

enum {
    WIDTH = 880,
    HEIGHT = 540,
    MARGIN = 24,
    LEFT = 84, /* the edges of the plotting area */
    RIGHT = WIDTH - MARGIN,
    TOP = 76,
    BOTTOM = HEIGHT - 76,
    DOT_ROOM = 7, /* what labels keep clear around a dot's centre */
    LABEL_HEIGHT = 16,
    LABEL_COLUMNS = 40,
};

/* Labels are set in a monospaced font, so that their width is known. */
#define COLUMN_WIDTH 7.3
#define LABEL_STYLE "class='label' style='font-family:Menlo,\"DejaVu Sans Mono\",monospace'"
#define BLUE "#2f81f7"
#define GREY "#7d8590"

/* A divergence below this is rounding, as that of the base from itself. */
#define LEAST_DIVERGENCE 1e-9

typedef struct Box {
    double x, y, width, height;
} Box;

typedef struct Dot {
    const Result *result;
    double x, y;
    bool on_front; /* no smaller file is as close to the base */
    char label[4 * LABEL_COLUMNS + 4];
    Box box; /* the label's; its height is 0 until it has a place */
} Dot;

typedef struct Plot {
    FILE *out;
    Dot *dots; /* in order of size */
    size_t n_dots;
    double unit, x_min, x_max, x_step; /* bytes in a unit; units */
    double y_min, y_max;
} Plot;

/* Names */

/* Less ".gguf", and the "-00001-of-00002" of a shard. */
static Text stem_of(const char *name) {
    enum { SHARD_SUFFIX = 15, OF_FROM_END = 9 };
    Text stem = text_of(name);
    if (!text_ends(stem, TEXT(".gguf")) || stem.size == strlen(".gguf")) return stem;
    stem.size -= strlen(".gguf");
    if (stem.size > SHARD_SUFFIX && !memcmp(name + stem.size - OF_FROM_END, "-of-0", 5))
        stem.size -= SHARD_SUFFIX;
    return stem;
}

/* The length of the whole words that every name starts with. Q4_K_M is one word. */
static size_t common_start(const Plot *p) {
    const Text first = stem_of(p->dots->result->model);
    size_t size = first.size;
    for (const Dot *d = p->dots; d < p->dots + p->n_dots; d++) {
        const Text stem = stem_of(d->result->model);
        size = MIN(size, stem.size - 1);
        while (size &&
               (!strchr("/-.:", first.data[size - 1]) || memcmp(stem.data, first.data, size) != 0))
            size--;
    }
    return size;
}

/* Keeps the end of a long name, where the type stands. */
static void set_label(Dot *d, Text name) {
    int columns = 0;
    size_t start = name.size;
    for (size_t i = name.size; i-- && columns < LABEL_COLUMNS - 2;) {
        if (name.size - i >= sizeof(d->label) - sizeof("…")) break;
        int32_t c;
        const bool valid =
            utf8proc_iterate((const uint8_t *)name.data + i, (utf8proc_ssize_t)(start - i), &c) > 0;
        if (!valid && i && start - i < 4) continue; /* perhaps the tail of a character */
        columns += valid ? MAX(utf8proc_charwidth(c), 1) : (int)(start - i);
        start = i;
    }
    snprintf(d->label, sizeof(d->label), "%s%.*s", start ? "…" : "", (int)(name.size - start),
             name.data + start);
    d->box.width = COLUMN_WIDTH * (columns + (start > 0)) + 4;
}

/* Scales */

static double divergence_of(const Dot *d) {
    return d->result->scores.divergence.value;
}

static double to_x(const Plot *p, double units) {
    return LEFT + (units - p->x_min) / (p->x_max - p->x_min) * (RIGHT - LEFT);
}

/* What a logarithmic axis cannot show lies on its foot. */
static double to_y(const Plot *p, double divergence) {
    const double share = log(fmax(divergence / p->y_min, 1)) / log(p->y_max / p->y_min);
    return BOTTOM - fmin(share, 1) * (BOTTOM - TOP);
}

static void choose_scales(Plot *p) {
    double small = (double)p->dots->result->file_bytes;
    double large = (double)p->dots[p->n_dots - 1].result->file_bytes;
    p->unit = size_unit(large).bytes;
    small /= p->unit;
    large /= p->unit;
    const double span = fmax(large - small, large / 20);
    p->x_step = svg_round_step(span / 8);
    p->x_min = fmax(p->x_step * floor((small - span / 40) / p->x_step), 0);
    p->x_max = p->x_step * ceil((large + span / 40) / p->x_step);

    double least = INFINITY, most = 0;
    for (const Dot *d = p->dots; d < p->dots + p->n_dots; d++) {
        if (divergence_of(d) < LEAST_DIVERGENCE) continue;
        least = fmin(least, divergence_of(d));
        most = fmax(most, divergence_of(d) + d->result->scores.divergence.error);
    }
    if (!most) least = most = 1e-3;
    p->y_min = 1 / svg_round_step(1.2 / least);
    p->y_max = svg_round_step(1.1 * most);
}

/* Placing labels */

static bool overlap(Box a, Box b) {
    return a.x < b.x + b.width && b.x < a.x + a.width && a.y < b.y + b.height &&
           b.y < a.y + a.height;
}

static double clamp(double x, double low, double high) {
    return fmin(fmax(x, low), high);
}

static double distance(Box box, const Dot *d) {
    return hypot(d->x - clamp(d->x, box.x, box.x + box.width),
                 d->y - clamp(d->y, box.y, box.y + box.height));
}

/* Whether the front's line from a to b, which runs right and down, passes through the box. */
static bool crosses(Box box, const Dot *a, const Dot *b) {
    if (!overlap(box, (Box){a->x, a->y, b->x - a->x, b->y - a->y})) return false;
    const double dx = b->x - a->x, dy = b->y - a->y;
    const double top_right = dx * (box.y - a->y) - dy * (box.x + box.width - a->x);
    const double bottom_left = dx * (box.y + box.height - a->y) - dy * (box.x - a->x);
    return top_right < 0 && bottom_left > 0;
}

/* What speaks against a place, in pixels of distance that it is worth; infinite if it is taken. */
static double clutter(const Plot *p, const Dot *own, Box box) {
    double cost = 0;
    const Dot *last = NULL;
    for (const Dot *d = p->dots; d < p->dots + p->n_dots; d++) {
        if (distance(box, d) < DOT_ROOM || (d->box.height && overlap(box, d->box))) return INFINITY;
        if (distance(box, d) < distance(box, own)) cost += 12; /* it could be taken for d's */
        if (!d->on_front) continue;
        if (last && crosses(box, last, d)) cost += 40;
        last = d;
    }
    return cost;
}

/* Tries the whole area. A label that fits nowhere is left to its dot's tooltip. */
static void place_label(const Plot *p, Dot *d) {
    enum { GRID = 2 };
    Box best = d->box;
    double least = INFINITY;
    for (int y = TOP - LABEL_HEIGHT / 2; y + LABEL_HEIGHT <= BOTTOM; y += GRID) {
        for (int x = LEFT + GRID; x + d->box.width <= RIGHT + MARGIN - GRID; x += GRID) {
            const Box box = {x, y, d->box.width, LABEL_HEIGHT};
            /* Best of all is level with the dot, on its right. */
            const double off_level = fabs(y + LABEL_HEIGHT / 2.0 - d->y);
            double cost = distance(box, d) + off_level / 4 + (x < d->x ? 4 : 0);
            if (cost < least) cost += clutter(p, d, box);
            if (cost >= least) continue;
            least = cost;
            best = box;
        }
    }
    d->box = best;
}

static int by_size(const void *a, const void *b) {
    const Dot *p = a, *q = b;
    const size_t x = p->result->file_bytes, y = q->result->file_bytes;
    if (x != y) return x < y ? -1 : 1;
    if (divergence_of(p) != divergence_of(q)) return divergence_of(p) < divergence_of(q) ? -1 : 1;
    return (p->result > q->result) - (p->result < q->result);
}

static void lay_out(Plot *p) {
    qsort(p->dots, p->n_dots, sizeof(Dot), by_size);
    choose_scales(p);
    const size_t skipped = common_start(p);
    double closest = INFINITY;
    for (Dot *d = p->dots; d < p->dots + p->n_dots; d++) {
        const Text stem = stem_of(d->result->model);
        set_label(d, (Text){stem.data + skipped, stem.size - skipped});
        d->x = to_x(p, (double)d->result->file_bytes / p->unit);
        d->y = to_y(p, divergence_of(d));
        d->on_front = divergence_of(d) < closest;
        closest = fmin(closest, divergence_of(d));
    }
    for (size_t i = 0; i < p->n_dots; i++) place_label(p, &p->dots[i]);
}

/* Drawing */

static void draw_axes(const Plot *p) {
    const char *centred = "class='soft' text-anchor='middle'";
    char text[32];
    for (int power = (int)floor(log10(p->y_min)); power <= (int)ceil(log10(p->y_max)); power++) {
        static const int digits[] = {1, 2, 5};
        const bool between = p->y_max / p->y_min < 2e4;
        for (size_t i = 0; i < (between ? COUNT(digits) : 1); i++) {
            const double value = digits[i] * pow(10, power), y = to_y(p, value);
            if (value < 0.99 * p->y_min || value > 1.01 * p->y_max) continue;
            fprintf(p->out, "<path class='grid' d='M%d %.1fH%d'/>\n", LEFT, y, RIGHT);
            snprintf(text, sizeof(text), "%.*f", MAX(-power, 0), value);
            svg_text(p->out, LEFT - 8, y + 4, LEFT - 16, "class='soft' text-anchor='end'", text);
        }
    }
    fprintf(p->out, "<path class='ink' d='M%d %dH%d'/>\n", LEFT, BOTTOM, RIGHT);
    for (int i = 0; i <= lround((p->x_max - p->x_min) / p->x_step); i++) {
        const double value = p->x_min + i * p->x_step, x = to_x(p, value);
        fprintf(p->out, "<path class='ink' d='M%.1f %dv4'/>\n", x, BOTTOM);
        snprintf(text, sizeof(text), "%g", value);
        svg_text(p->out, x, BOTTOM + 20, 0, centred, text);
    }
    snprintf(text, sizeof(text), "file size (%s)", size_unit(p->unit).name);
    svg_text(p->out, (LEFT + RIGHT) / 2.0, BOTTOM + 40, 0, centred, text);
}

static void draw_dot(const Plot *p, const Dot *d) {
    const Estimate e = d->result->scores.divergence;
    const char *colour = d->on_front ? BLUE : GREY;
    fprintf(p->out, "<path class='error' stroke='%s' d='M%.1f %.1fV%.1f'/>\n", colour, d->x,
            to_y(p, e.value + e.error), to_y(p, e.value - e.error));
    fprintf(p->out, "<circle cx='%.1f' cy='%.1f' r='4' stroke='%s' fill='%s'><title>", d->x, d->y,
            colour, e.value < LEAST_DIVERGENCE ? "none" : colour);
    write_escaped(p->out, d->result->model, SYNTAX_XML);
    fprintf(p->out, ": %.6f ± %.6f at %.2f bits per weight</title></circle>\n", e.value, e.error,
            bits_per_weight(d->result));
}

static void draw_label(const Plot *p, const Dot *d) {
    const Box b = d->box;
    if (!b.height) return;
    if (distance(b, d) > DOT_ROOM + 3)
        fprintf(p->out, "<path stroke='" GREY "' stroke-width='.6' d='M%.1f %.1fL%.1f %.1f'/>\n",
                d->x, d->y, clamp(d->x, b.x, b.x + b.width), clamp(d->y, b.y, b.y + b.height));
    svg_text(p->out, b.x + 2, b.y + 12, 0, LABEL_STYLE, d->label);
}

static void draw(const Plot *p, const char *base) {
    const Result *first = p->dots->result;
    const Dot *end = p->dots + p->n_dots;
    char note[512];
    snprintf(note, sizeof(note), "from %.300s, on %d chunk%s of %d tokens; lower is better",
             file_name_of(base), first->n_chunks, first->n_chunks == 1 ? "" : "s", first->context);
    svg_begin(p->out, WIDTH, HEIGHT);
    svg_text(p->out, MARGIN, 36, 0, "class='title'", "Mean KL divergence");
    svg_text(p->out, MARGIN, 55, RIGHT - MARGIN, "class='soft'", note);
    draw_axes(p);
    fputs("<polyline fill='none' stroke='" BLUE "' stroke-opacity='.5' points='", p->out);
    for (const Dot *d = p->dots; d < end; d++)
        if (d->on_front) fprintf(p->out, " %.1f,%.1f", d->x, d->y);
    fputs("'/>\n", p->out);
    for (const Dot *d = p->dots; d < end; d++) draw_label(p, d);
    for (const Dot *d = p->dots; d < end; d++) draw_dot(p, d);
    svg_text(
        p->out, MARGIN, HEIGHT - 14, 0, "class='soft'",
        "Bars are standard errors. Grey: a file that is no larger does as well. Hollow: zero.");
    fputs("</svg>\n", p->out);
}

QuernStatus write_plot(OutputFile *file, const Result *results, size_t count, const char *base,
                       QuernError *err) {
    char *svg = NULL;
    size_t size = 0;
    Plot plot = {.dots = calloc(count, sizeof(Dot)), .n_dots = count};
    if (plot.dots) plot.out = open_memstream(&svg, &size);
    bool drawn = false;
    if (plot.out) {
        for (size_t i = 0; i < count; i++) plot.dots[i].result = &results[i];
        lay_out(&plot);
        draw(&plot, base);
        drawn = !ferror(plot.out);
        drawn &= !fclose(plot.out) && svg;
    }
    const QuernStatus status = drawn ? qn_output_write(file, svg, size, err) : FAIL_MEMORY(err);
    free(svg);
    free(plot.dots);
    return status ? status : qn_output_commit(file, err);
}
