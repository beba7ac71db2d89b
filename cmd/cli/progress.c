/* The progress bar on standard error. */
#include <string.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "base/clock.h"
#include "cli/report.h"

enum { BAR_WIDTH = 24 };

static struct {
    char label[128];
    double start_time, start_done, done, next_draw;
    int drawn; /* columns in use */
} bar;

void progress_clear(void) {
    if (!bar.drawn) return;
    fprintf(stderr, "\r%*s\r", bar.drawn, "");
    fflush(stderr);
    bar.drawn = 0;
}

static int terminal_columns(void) {
    struct winsize size;
    return ioctl(STDERR_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col ? size.ws_col : 80;
}

static void draw(double share, double seconds_left) {
    char cells[BAR_WIDTH + 1] = {0}, left[32] = "", line[256];
    for (int i = 0; i < BAR_WIDTH; i++) cells[i] = i < (int)(share * BAR_WIDTH) ? '#' : '-';
    if (seconds_left >= 0 && seconds_left < 1e6) {
        const int seconds = (int)(seconds_left + 0.5);
        snprintf(left, sizeof(left), " %d:%02d left", seconds / 60, seconds % 60);
    }
    snprintf(line, sizeof(line), "[%s] %3d%%%s  %s", cells, (int)(share * 100), left, bar.label);
    /* With ASCII alone a byte is a column, and the line cannot wrap. */
    for (char *c = line; *c; c++)
        if (*c < ' ' || *c > '~') *c = '?';
    const int columns = terminal_columns() - 1;
    bar.drawn = MIN(columns, MAX(bar.drawn, (int)strlen(line)));
    fprintf(stderr, "\r%-*.*s", bar.drawn, bar.drawn, line);
    fflush(stderr);
}

void progress_show(const char *label, double done, double total) {
    if (cli.verbosity < 0 || total <= 0) return;
    const double now = qn_seconds();
    if (done < bar.done || strncmp(label, bar.label, sizeof(bar.label) - 1) != 0) {
        snprintf(bar.label, sizeof(bar.label), "%s", label);
        bar.start_time = now;
        bar.start_done = done;
    }
    bar.done = done;
    if (now < bar.next_draw && bar.drawn) return;
    bar.next_draw = now + 0.1;
    if (!isatty(STDERR_FILENO)) return;
    const double gained = done - bar.start_done;
    draw(MIN(done / total, 1), gained > 0 ? (total - done) * (now - bar.start_time) / gained : -1);
}
