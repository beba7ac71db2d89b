/* --plot: the training loss and the held-out loss, step by step. */
#include <math.h>
#include <stdlib.h>

#include "harness/svg.h"
#include "job.h"

enum {
    WIDTH = 880,
    HEIGHT = 480,
    MARGIN = 24,
    LEFT = 76, /* the edges of the plotting area */
    RIGHT = WIDTH - 2 * MARGIN,
    TOP = 84,
    BOTTOM = HEIGHT - 60,
    MOST_POINTS = 400, /* of a curve; a longer run's are means */
    MOST_DOTS = 60,
};

#define TRAINING_COLOR "#2f81f7"
#define HELD_OUT_COLOR "#db6d28"

typedef struct LossPlot {
    FILE *out;
    const TrainLoop *loop;
    double low, high, tick;
} LossPlot;

static double x_of(const LossPlot *p, double step) {
    return LEFT + step / p->loop->params.schedule.n_steps * (RIGHT - LEFT);
}

static double y_of(const LossPlot *p, double loss) {
    return BOTTOM - (loss - p->low) / (p->high - p->low) * (BOTTOM - TOP);
}

/* fmin() and fmax() pass over the NaN that stands for no loss. */
static void choose_range(LossPlot *p) {
    double least = INFINITY, most = 0;
    for (int32_t step = 0; step <= p->loop->progress.step; step++) {
        const Losses *at = &p->loop->losses[step];
        least = fmin(least, fmin(at->training, at->held_out));
        most = fmax(most, fmax(at->training, at->held_out));
    }
    p->tick = svg_round_step(fmax(fmax(most - least, most / 100), 1e-6) / 8);
    p->low = p->tick * floor(least / p->tick);
    p->high = p->tick * (floor(most / p->tick) + 1);
}

static void draw_grid(const LossPlot *p) {
    const char *centred = "class='soft' text-anchor='middle'";
    const int32_t n_steps = p->loop->params.schedule.n_steps;
    char number[32];
    for (int i = 0; p->low + (i - 0.5) * p->tick < p->high; i++) {
        const double loss = p->low + i * p->tick;
        fprintf(p->out, "<path class='%s' d='M%d %.1fH%d'/>\n", i ? "grid" : "ink", LEFT,
                y_of(p, loss), RIGHT);
        snprintf(number, sizeof(number), "%g", loss);
        svg_text(p->out, LEFT - 8, y_of(p, loss) + 4, LEFT - 16, "class='soft' text-anchor='end'",
                 number);
    }
    const int32_t stride = (int32_t)lround(svg_round_step(fmax(n_steps / 10.0, 1)));
    for (int32_t step = 0; step <= n_steps; step += stride) {
        fprintf(p->out, "<path class='ink' d='M%.1f %dv4'/>\n", x_of(p, step), BOTTOM);
        snprintf(number, sizeof(number), "%d", step);
        svg_text(p->out, x_of(p, step), BOTTOM + 20, 0, centred, number);
    }
    svg_text(p->out, (LEFT + RIGHT) / 2.0, BOTTOM + 42, 0, centred, "step");
}

static void draw_dot(const LossPlot *p, double step, double loss, const char *color) {
    fprintf(p->out, "<circle cx='%.1f' cy='%.1f' r='3' fill='%s'/>\n", x_of(p, step), y_of(p, loss),
            color);
}

static double loss_at(const LossPlot *p, int32_t step, bool held_out) {
    return held_out ? p->loop->losses[step].held_out : p->loop->losses[step].training;
}

static void draw_curve(const LossPlot *p, bool held_out, const char *color) {
    const int32_t last = p->loop->progress.step;
    int32_t count = 0, n_summed = 0, n_seen = 0;
    double steps = 0, losses = 0;
    for (int32_t step = 0; step <= last; step++) count += !isnan(loss_at(p, step, held_out));
    fprintf(p->out, "<polyline fill='none' stroke='%s' stroke-width='1.5' points='", color);
    for (int32_t step = 0; step <= last; step++) {
        if (isnan(loss_at(p, step, held_out))) continue;
        steps += step;
        losses += loss_at(p, step, held_out);
        n_summed++;
        if (++n_seen < count && n_summed < DIV_UP(count, MOST_POINTS)) continue;
        fprintf(p->out, " %.1f,%.1f", x_of(p, steps / n_summed), y_of(p, losses / n_summed));
        steps = losses = n_summed = 0;
    }
    fputs("'/>\n", p->out);
    for (int32_t step = 0; step <= last && count <= (held_out ? MOST_DOTS : 1); step++)
        if (!isnan(loss_at(p, step, held_out)))
            draw_dot(p, step, loss_at(p, step, held_out), color);
}

/* Returns where the next entry of the legend can start. */
static double draw_key(const LossPlot *p, double x, const char *color, const char *text) {
    fprintf(p->out, "<path stroke='%s' stroke-width='2' d='M%.1f 58h18'/>\n", color, x);
    svg_text(p->out, x + 24, 62, 0, "", text);
    return x + 44 + svg_text_width(text);
}

static void draw_ring(const LossPlot *p, double x, double y) {
    fprintf(p->out, "<circle class='ink' cx='%.1f' cy='%.1f' r='7' fill='none'/>\n", x, y);
}

static void draw_losses(const LossPlot *p, const char *model) {
    const TrainLoop *t = p->loop;
    const int32_t kept = t->progress.kept_step;
    char text[320];
    svg_begin(p->out, WIDTH, HEIGHT);
    snprintf(text, sizeof(text), "%.200s", model);
    svg_text(p->out, MARGIN, 36, 0, "class='title'", "Loss per token, in nats");
    svg_text(p->out, WIDTH - MARGIN, 36, WIDTH / 2.0, "class='soft' text-anchor='end'", text);
    draw_grid(p);
    draw_curve(p, false, TRAINING_COLOR);
    double x = draw_key(p, MARGIN, TRAINING_COLOR, "training");
    if (t->held_out.count) {
        draw_curve(p, true, HELD_OUT_COLOR);
        x = draw_key(p, x, HELD_OUT_COLOR, "held out");
    }
    if (kept >= 0 && !isnan(t->losses[kept].held_out)) {
        draw_ring(p, x_of(p, kept), y_of(p, t->losses[kept].held_out));
        draw_ring(p, x + 7, 58);
        snprintf(text, sizeof(text), "kept: %.4f at step %d", t->losses[kept].held_out, kept);
        svg_text(p->out, x + 20, 62, 0, "", text);
    }
    fputs("</svg>\n", p->out);
}

QuernStatus write_loss_plot(OutputFile *file, const TrainLoop *t, const char *model,
                            QuernError *err) {
    char *svg = NULL;
    size_t size = 0;
    LossPlot plot = {.out = open_memstream(&svg, &size), .loop = t};
    if (!plot.out) return FAIL_MEMORY(err);
    choose_range(&plot);
    draw_losses(&plot, model);
    bool failed = ferror(plot.out);
    failed |= fclose(plot.out) != 0;
    const QuernStatus status =
        failed || !svg ? FAIL_MEMORY(err) : qn_output_write(file, svg, size, err);
    free(svg);
    return status ? status : qn_output_commit(file, err);
}
