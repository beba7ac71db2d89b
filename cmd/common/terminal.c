#include "common/terminal.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <stdatomic.h>
#include <string.h>
#include <termios.h>
#include <unistd.h>

#include "base/os.h"

#define PASTE_ON "\033[?2004h"
#define PASTE_OFF "\033[?2004l"
#define COLOR_OFF "\033[0m"

static const int signals[] = {SIGINT,  SIGWINCH, SIGTSTP, SIGHUP,  SIGQUIT, SIGTERM, SIGPIPE,
                              SIGALRM, SIGUSR1,  SIGUSR2, SIGXCPU, SIGABRT, SIGBUS,  SIGSEGV};

static struct {
    bool is_open;
    struct sigaction previous[COUNT(signals)];
    int wake[2]; /* a pipe, since any thread may be the one that takes a signal */
    atomic_bool interrupted, needs_redraw;

    atomic_bool held;
    int screen;
    struct termios original;

    uint8_t input[4096];
    size_t at, size;
} terminal = {.wake = {-1, -1}};

/* If this fails, the terminal is gone or the reader is already awake. */
static void send_text(int fd, const char *text) {
    const ssize_t written = write(fd, text, strlen(text));
    (void)written;
}

static bool release(void) {
    if (!atomic_exchange(&terminal.held, false)) return false;
    send_text(terminal.screen, PASTE_OFF COLOR_OFF);
    tcsetattr(STDIN_FILENO, TCSANOW, &terminal.original);
    return true;
}

static void suspend(void) {
    struct termios modes;
    const bool was_held = tcgetattr(STDIN_FILENO, &modes) == 0 && release();
    struct sigaction ours;
    sigaction(SIGTSTP, &(struct sigaction){.sa_handler = SIG_DFL}, &ours);
    raise(SIGTSTP);
    sigaction(SIGTSTP, &ours, NULL);
    if (!was_held) return;
    tcsetattr(STDIN_FILENO, TCSANOW, &modes); /* in the background, this waits for `fg` */
    terminal.held = true;
    send_text(terminal.screen, PASTE_ON);
}

/* Leaves the signal to whoever had it before. A lost page faults again by itself, with its address.
 */
static void pass_on(int number, const siginfo_t *info) {
    release();
    for (size_t i = 0; i < COUNT(signals); i++)
        if (signals[i] == number) sigaction(number, &terminal.previous[i], NULL);
    if (number != SIGBUS || !qn_os_is_lost_page(info)) raise(number);
}

static void on_signal(int number, siginfo_t *info, void *context) {
    (void)context;
    const int saved_errno = errno;
    if (number == SIGTSTP) suspend();
    if (number == SIGINT)
        terminal.interrupted = true;
    else if (number == SIGTSTP || number == SIGWINCH)
        terminal.needs_redraw = true;
    else
        pass_on(number, info);
    send_text(terminal.wake[1], "!");
    errno = saved_errno;
}

QuernStatus terminal_open(QuernError *err) {
    if (!isatty(STDIN_FILENO)) return QUERN_OK;
    if (pipe(terminal.wake) != 0) return FAIL_ERRNO(err, "terminal");
    fcntl(terminal.wake[1], F_SETFL, O_NONBLOCK);
    const struct sigaction action = {.sa_sigaction = on_signal,
                                     .sa_flags = SA_SIGINFO | SA_RESTART | SA_NODEFER};
    for (size_t i = 0; i < COUNT(signals); i++) {
        sigaction(signals[i], NULL, &terminal.previous[i]);
        if (terminal.previous[i].sa_handler != SIG_IGN) sigaction(signals[i], &action, NULL);
    }
    terminal.is_open = true;
    return QUERN_OK;
}

void terminal_hold(int screen) {
    tcdrain(STDIN_FILENO); /* waits for `fg`, so that the modes are not those of a shell's editor */
    if (tcgetattr(STDIN_FILENO, &terminal.original) != 0) return;
    terminal.screen = screen;
    terminal.held = true;
    send_text(screen, PASTE_ON);
}

void terminal_close(void) {
    if (!terminal.is_open) return;
    release();
    for (size_t i = 0; i < COUNT(signals); i++) sigaction(signals[i], &terminal.previous[i], NULL);
    close(terminal.wake[0]);
    close(terminal.wake[1]);
    terminal.is_open = false;
}

bool terminal_interrupted(void) {
    return terminal.interrupted;
}

void terminal_forget_interrupt(void) {
    if (atomic_exchange(&terminal.interrupted, false)) terminal.at = terminal.size;
}

int terminal_read(void) {
    for (;;) {
        if (terminal.interrupted) return KEY_INTERRUPT;
        if (terminal.at < terminal.size) return terminal.input[terminal.at++];
        if (atomic_exchange(&terminal.needs_redraw, false)) return KEY_REDRAW;

        struct pollfd fds[] = {{.fd = STDIN_FILENO, .events = POLLIN},
                               {.fd = terminal.wake[0], .events = POLLIN}};
        if (poll(fds, COUNT(fds), -1) < 0) {
            if (errno == EINTR) continue;
            return KEY_FAILED;
        }
        if (terminal.interrupted) continue; /* what follows Ctrl-C is for the next prompt */
        const int fd = fds[1].revents ? terminal.wake[0] : STDIN_FILENO;
        const ssize_t size = read(fd, terminal.input, sizeof(terminal.input));
        if (size <= 0) return size ? KEY_FAILED : KEY_END;
        terminal.at = 0;
        terminal.size = fd == STDIN_FILENO ? (size_t)size : 0;
    }
}
