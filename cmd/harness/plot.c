#include "plot.h"

#include <string.h>

#include "svg.h"

enum {
    WIDTH = 880,
    MARGIN = 24,
    GUTTER = 40,
    HEADING = 46,  /* a panel's title, note and unit */
    Y_LABELS = 46, /* the room left of a line chart */
    PLOT_HEIGHT = 220,
    X_LABELS = 48,
    LEGEND_ROW = 18,
    BAR_ROW = 44,
};

/* Each has a contrast of 3:1 with both backgrounds. Dashes tell later series apart. */
static const char *const colours[] = {"#2f81f7", "#e16f24", "#1a9e62", "#b45fd6",
                                      "#e5484d", "#1598b0", "#a88700", "#7d8590"};
static const char *const dashes[] = {"none", "7 4", "2 3"};

static const char *colour(int series) {
    return colours[(size_t)series % COUNT(colours)];
}

static const char *dash(int series) {
    return dashes[(size_t)series / COUNT(colours) % COUNT(dashes)];
}

static const char *label(const Chart *c, int series) {
    return json_string_value(json_array_get(c->labels, (size_t)series));
}

static void draw_value(FILE *out, double x, double y, const char *anchor, double value) {
    const int decimals = value < 10 ? 2 : value < 100;
    fprintf(out, "<text x='%.1f' y='%.1f' class='value' text-anchor='%s'>%.*f</text>\n", x, y,
            anchor, decimals, value);
}

static double highest(const Chart *c) {
    double top = 1e-9;
    for (size_t i = 0; i < c->n_points; i++) top = fmax(top, c->points[i].y + c->points[i].spread);
    return top;
}

static void draw_bars(FILE *out, const Chart *c, double width) {
    const double scale = (width - 56) / highest(c);
    for (size_t i = 0; i < c->n_points; i++) {
        const Point *p = &c->points[i];
        const double y = HEADING + (double)i * BAR_ROW + 18;
        const double low = fmax(p->y - p->spread, 0) * scale, high = (p->y + p->spread) * scale;
        svg_text(out, 0, y - 5, width, "", label(c, p->series));
        fprintf(out, "<rect y='%.1f' width='%.1f' height='18' rx='2' fill='%s'/>\n", y,
                p->y * scale, colour(p->group));
        if (p->spread)
            fprintf(out, "<path class='ink error' d='M%.1f %.1fv8m0-4H%.1fm0-4v8' fill='none'/>\n",
                    low, y + 5, high);
        draw_value(out, high + 6, y + 13, "start", p->y);
    }
}

/* Maps a chart's numbers to its panel. */
typedef struct Frame {
    double width, x_min, x_max, y_max, y_step;
    bool logarithmic;
} Frame;

static double to_x(const Frame *f, double x) {
    const double share = f->logarithmic ? log(x / f->x_min) / log(f->x_max / f->x_min)
                                        : (x - f->x_min) / (f->x_max - f->x_min);
    return Y_LABELS + 18 + share * (f->width - Y_LABELS - 36);
}

static double to_y(const Frame *f, double y) {
    return HEADING + 8 + (1 - fmax(y, 0) / f->y_max) * (PLOT_HEIGHT - 8);
}

/* The least x of any point above `after`; infinite if there is none. */
static double next_x(const Chart *c, double after) {
    double next = INFINITY;
    for (size_t i = 0; i < c->n_points; i++)
        if (c->points[i].x > after) next = fmin(next, c->points[i].x);
    return next;
}

static Frame frame_of(const Chart *c, double width) {
    Frame f = {.width = width, .x_min = next_x(c, -INFINITY)};
    for (size_t i = 0; i < c->n_points; i++) f.x_max = fmax(f.x_max, c->points[i].x);
    /* Steps that grow call for a logarithmic axis. */
    const double second = next_x(c, f.x_min), third = next_x(c, second);
    f.logarithmic = f.x_min > 0 && isfinite(third) && third - second > second - f.x_min;

    const double top = 1.08 * highest(c);
    f.y_step = svg_round_step(top / 6);
    f.y_max = f.y_step * ceil(top / f.y_step);
    return f;
}

static void draw_axes(FILE *out, const Chart *c, const Frame *f) {
    char text[32];
    for (int i = 0; i <= lround(f->y_max / f->y_step); i++) {
        const double y = to_y(f, i * f->y_step);
        fprintf(out, "<path class='%s' d='M%d %.1fH%.1f'/>\n", i ? "grid" : "ink", Y_LABELS, y,
                f->width);
        snprintf(text, sizeof(text), "%.10g", i * f->y_step);
        svg_text(out, Y_LABELS - 6, y + 4, Y_LABELS, "class='soft' text-anchor='end'", text);
    }
    const char *centred = "class='soft' text-anchor='middle'";
    const double base = to_y(f, 0);
    double x = f->x_min, taken = 0;
    while (isfinite(x)) {
        snprintf(text, sizeof(text), "%.0f", x);
        const double at = to_x(f, x), half = svg_text_width(text) / 2 + 4;
        if (at - half >= taken) {
            fprintf(out, "<path class='ink' d='M%.1f %.1fv4'/>\n", at, base);
            svg_text(out, at, base + 18, 0, centred, text);
            taken = at + half;
        }
        x = next_x(c, x);
    }
    svg_text(out, (Y_LABELS + f->width) / 2, base + 36, 0, centred, c->x->axis);
}

static void draw_series(FILE *out, const Frame *f, const Point *points, size_t n) {
    const int series = points->series;
    fprintf(out, "<g stroke='%s' fill='%s'>\n", colour(series), colour(series));
    fprintf(out, "<polyline fill='none' stroke-width='2' stroke-dasharray='%s' points='",
            dash(series));
    for (const Point *p = points; p < points + n; p++)
        fprintf(out, " %.1f,%.1f", to_x(f, p->x), to_y(f, p->y));
    fputs("'/>\n", out);
    for (const Point *p = points; p < points + n; p++) {
        const double x = to_x(f, p->x);
        fprintf(out, "<circle cx='%.1f' cy='%.1f' r='2.5'><title>%.2f ± %.2f</title></circle>\n", x,
                to_y(f, p->y), p->y, p->spread);
        if (p->spread)
            fprintf(out, "<path class='error' d='M%.1f %.1fh8m-4 0V%.1fm-4 0h8' fill='none'/>\n",
                    x - 4, to_y(f, p->y + p->spread), to_y(f, p->y - p->spread));
    }
    fputs("</g>\n", out);
}

static size_t legend_rows(const Chart *c) {
    return json_array_size(c->labels) > 1 ? json_array_size(c->labels) : 0;
}

static void draw_lines(FILE *out, const Chart *c, double width) {
    const Frame f = frame_of(c, width);
    draw_axes(out, c, &f);
    for (size_t first = 0, end = 0; first < c->n_points; first = end) {
        while (end < c->n_points && c->points[end].series == c->points[first].series) end++;
        draw_series(out, &f, c->points + first, end - first);
    }
    /* A lone short series has room for its numbers. */
    for (size_t i = 0; !legend_rows(c) && c->n_points <= 8 && i < c->n_points; i++) {
        const Point *p = &c->points[i];
        draw_value(out, to_x(&f, p->x), to_y(&f, p->y + p->spread) - 8, "middle", p->y);
    }
    for (int s = 0; s < (int)legend_rows(c); s++) {
        const int y = HEADING + PLOT_HEIGHT + X_LABELS + s * LEGEND_ROW + 8;
        fprintf(out, "<path d='M%d %dh20' stroke='%s' stroke-width='3' stroke-dasharray='%s'/>\n",
                Y_LABELS, y, colour(s), dash(s));
        svg_text(out, Y_LABELS + 28, y + 4, width - Y_LABELS - 28, "", label(c, s));
    }
}

static size_t chart_height(const Chart *c) {
    if (!c->panel) return 0;
    if (!c->x) return HEADING + c->n_points * BAR_ROW + 16;
    return HEADING + PLOT_HEIGHT + X_LABELS + legend_rows(c) * LEGEND_ROW + 16;
}

static void draw_charts(FILE *out, const Chart charts[MAX_PANELS], int n, const char *caption) {
    size_t tops[MAX_PANELS / 2 + 1] = {MARGIN};
    for (int i = 0; i < MAX_PANELS; i += 2)
        tops[i / 2 + 1] = tops[i / 2] + MAX(chart_height(&charts[i]), chart_height(&charts[i + 1]));
    const size_t height = tops[MAX_PANELS / 2] + MARGIN;

    svg_begin(out, WIDTH, height);
    const int full = WIDTH - 2 * MARGIN, half = (full - GUTTER) / 2;
    for (int i = 0; i < n; i++) {
        const Chart *c = &charts[i];
        const int width = i == n - 1 && i % 2 == 0 ? full : half;
        fprintf(out, "<g transform='translate(%d %zu)'>\n", MARGIN + i % 2 * (half + GUTTER),
                tops[i / 2]);
        fprintf(out,
                "<text y='14'><tspan class='title'>%s</tspan><tspan dx='8'>%s</tspan></text>\n",
                c->panel->title, c->panel->unit);
        svg_text(out, 0, 33, width, "class='soft'", c->note);
        (c->x ? draw_lines : draw_bars)(out, c, width);
        fputs("</g>\n", out);
    }
    svg_text(out, MARGIN, (double)height - 18, full, "class='soft'", caption);
    fputs("</svg>\n", out);
}

bool plot_write(FILE *out, const Panel panels[MAX_PANELS], const Dimension *dimensions,
                const char *caption) {
    Chart charts[MAX_PANELS] = {0};
    int n = 0;
    bool ok = true;
    for (int i = 0; ok && i < MAX_PANELS; i++)
        if (json_array_size(panels[i].rows)) ok = chart_init(&charts[n++], &panels[i], dimensions);
    if (ok) draw_charts(out, charts, n, caption);
    while (n--) chart_free(&charts[n]);
    return ok;
}
