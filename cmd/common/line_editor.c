#include "common/line_editor.h"

#include <errno.h>
#include <stdlib.h>
#include <unistd.h>

#include "cli/report.h"
#include "common/terminal.h"
#include "config.h"

#if QN_HAVE_LIBEDIT
#include <histedit.h>
#include <locale.h>
#endif

static struct {
    EditorParams params;
    FILE *screen; /* NULL unless standard input is a terminal */
    bool ended, after_cr;
    int error;   /* the errno that ended the input */
    bool begun;  /* a line has been read */
    bool edited; /* libedit is in use */
} editor;

/* Notes the end of the input, after which it gives nothing else. */
static int next_key(void) {
    if (editor.ended) return KEY_END;
    const int key = terminal_read();
    if (key == KEY_FAILED) editor.error = errno;
    editor.ended = key == KEY_END || key == KEY_FAILED;
    return key;
}

void editor_show(const char *text) {
    if (!editor.screen) return;
    fputs(text, editor.screen);
    fflush(editor.screen);
}

/* Gives CR and CRLF as LF. Terminals send a paste's line ends as CR, and files may have either. */
static int next_text_key(void) {
    for (;;) {
        const int key = next_key();
        if (key == KEY_REDRAW) continue;
        const bool completes_crlf = key == '\n' && editor.after_cr;
        editor.after_cr = key == '\r';
        if (!completes_crlf) return key == '\r' ? '\n' : key;
    }
}

static void read_plain_line(const char *prompt, Buffer *text) {
    editor_show(prompt);
    int key;
    while ((key = next_text_key()) >= 0 && key != '\n') {
        buffer_add(text, &(uint8_t){(uint8_t)key}, 1);
        if (text->size > editor.params.limit || text->failed) break;
        const bool is_mark = text->size == 3 && !memcmp(text->data, "\xef\xbb\xbf", 3);
        if (is_mark && !editor.begun) text->size = 0; /* of byte order, from a saved script */
    }
    editor.begun = true;
    if (key < 0) editor_show("\n");
}

#if QN_HAVE_LIBEDIT

/* libedit redraws the whole line for each key, and loses its place in one that is taller than the
 * window. So a larger paste than this stands in the line as a label. */
enum { MAX_SHOWN_BYTES = 600, MAX_SHOWN_LINES = 10 };
enum { HISTORY_LENGTH = 1000, NO_KEY = INT32_MIN };

#define LABEL_START "[paste "
#define PASTE_END "\033[201~"

typedef struct Paste {
    char label[96];
    Buffer text;
} Paste;

static struct {
    EditLine *el;
    History *history;
    const char *prompt;
    int unread;    /* a key, or NO_KEY */
    Buffer pastes; /* of Paste; the history may name any of them */
} edit = {.unread = NO_KEY};

static char *get_prompt(EditLine *el) {
    (void)el;
    return (char *)edit.prompt;
}

static void redraw(void) {
    el_resize(edit.el);
    editor_show("\r\033[J");
    el_set(edit.el, EL_REFRESH);
}

/* Ctrl-C is given as Enter, so that libedit leaves the cursor below the line. */
static int get_character(EditLine *el, wchar_t *character) {
    (void)el;
    mbstate_t state = {0};
    for (bool is_first = true;;) {
        int key = edit.unread == NO_KEY ? next_key() : edit.unread;
        edit.unread = NO_KEY;
        if (key == KEY_REDRAW) {
            redraw();
            continue;
        }
        if (key == KEY_INTERRUPT) key = '\n';
        if (key < 0) return 0;
        const size_t size = mbrtowc(character, &(char){(char)key}, 1, &state);
        if (size == (size_t)-1) {
            *character = 0xfffd;
            if (!is_first) edit.unread = key;
        }
        if (size != (size_t)-2) return 1;
        is_first = false;
    }
}

/* Returns whether it came to its end. */
static bool read_paste(Buffer *text) {
    const size_t end_size = strlen(PASTE_END);
    while (text->size <= editor.params.limit && !text->failed) {
        const int key = next_text_key();
        if (key < 0) return false;
        buffer_add(text, &(uint8_t){(uint8_t)key}, 1);
        if (text->size >= end_size &&
            !memcmp(text->data + text->size - end_size, PASTE_END, end_size)) {
            text->size -= end_size;
            text->data[text->size] = 0;
            return true;
        }
    }
    /* The rest of it must not be taken for typing. */
    editor.error = text->failed ? ENOMEM : EMSGSIZE;
    editor.ended = true;
    return false;
}

static unsigned char insert_paste(EditLine *el, int key) {
    (void)key;
    Paste paste = {0};
    if (!read_paste(&paste.text) || !paste.text.size) {
        free(paste.text.data);
        return CC_REFRESH;
    }
    const char *text = (const char *)paste.text.data;
    const size_t size = paste.text.size;
    size_t n_lines = 1;
    for (size_t i = 0; i + 1 < size; i++) n_lines += text[i] == '\n';
    const bool is_small = size <= MAX_SHOWN_BYTES && n_lines <= MAX_SHOWN_LINES;
    if (is_small && strlen(text) == size && el_insertstr(el, text) == 0) {
        free(paste.text.data);
        return CC_REFRESH;
    }

    snprintf(paste.label, sizeof(paste.label), LABEL_START "%zu: %zu line%s, %zu bytes]",
             BUFFER_COUNT(edit.pastes, Paste) + 1, n_lines, n_lines == 1 ? "" : "s", size);
    buffer_add(&edit.pastes, &paste, sizeof(paste));
    if (!edit.pastes.failed) return el_insertstr(el, paste.label) ? CC_ERROR : CC_REFRESH;
    free(paste.text.data);
    return CC_ERROR;
}

static unsigned char insert_newline(EditLine *el, int key) {
    (void)key;
    return el_insertstr(el, "\n") ? CC_ERROR : CC_REFRESH;
}

/* The paste whose label starts here, if any. */
static const Paste *paste_at(const char *text) {
    if (strncmp(text, LABEL_START, strlen(LABEL_START)) != 0) return NULL;
    const size_t index = strtoul(text + strlen(LABEL_START), NULL, 10) - 1;
    if (index >= BUFFER_COUNT(edit.pastes, Paste)) return NULL;
    const Paste *paste = (const Paste *)edit.pastes.data + index;
    return strncmp(text, paste->label, strlen(paste->label)) ? NULL : paste;
}

/* Puts a terminated message in the history, and then its pastes in the place of their labels. */
static void accept_edited(Buffer *message) {
    char *typed = (char *)message->data;
    if (*typed) history(edit.history, &(HistEvent){0}, H_ENTER, typed);
    *message = (Buffer){0};
    for (const char *at = typed; *at && message->size <= editor.params.limit;) {
        const Paste *paste = paste_at(at);
        if (paste)
            buffer_add(message, paste->text.data, paste->text.size);
        else
            buffer_add(message, at, 1);
        at += paste ? strlen(paste->label) : 1;
    }
    free(typed);
}

static void read_edited_line(const char *prompt, Buffer *text) {
    /* libedit counts the columns of its prompt, so that is the last line alone. */
    const char *newline = strrchr(prompt, '\n');
    edit.prompt = newline ? newline + 1 : prompt;
    fwrite(prompt, 1, edit.prompt - prompt, editor.screen);

    int count;
    const char *line = el_gets(edit.el, &count);
    if (line && !editor.ended) {
        const size_t size = strlen(line);
        buffer_add(text, line, size - (size && line[size - 1] == '\n'));
    } else {
        editor.ended = true;
        editor_show("\n");
    }
}

static void bind_keys(EditLine *el) {
    static const char *const bindings[][2] = {
        {"^I", "ed-insert"},           {"^R", "em-inc-search-prev"},
        {"^W", "ed-delete-prev-word"}, {"\033[1~", "ed-move-to-beg"},
        {"\033[4~", "ed-move-to-end"}, {"\033[3~", "ed-delete-next-char"},
        {"\033[1;5D", "ed-prev-word"}, {"\033[1;5C", "em-next-word"},
        {"\033\r", "insert-newline"},
    };
    el_set(el, EL_EDITOR, "emacs");
    el_wset(el, EL_ADDFN, L"insert-newline", L"Start a new line in the message", insert_newline);
    el_wset(el, EL_ADDFN, L"insert-paste", L"Take a bracketed paste as text", insert_paste);
    for (size_t i = 0; i < COUNT(bindings); i++)
        el_set(el, EL_BIND, bindings[i][0], bindings[i][1], NULL);
    el_source(el, NULL); /* ~/.editrc, whose `bind -v` would unbind the next one */
    el_set(el, EL_BIND, "\033[200~", "insert-paste", NULL);
}

static QuernStatus open_edited(QuernError *err) {
    const char *term = getenv("TERM");
    if (!term || !*term || !strcmp(term, "dumb") || !isatty(fileno(editor.screen))) return QUERN_OK;
    /* Not the user's locale: messages are UTF-8 whatever that says. */
    if (!setlocale(LC_CTYPE, "C.UTF-8")) return QUERN_OK;

    terminal_hold(fileno(editor.screen));
    edit.history = history_init();
    edit.el = el_init("quern", stdin, editor.screen, stderr);
    if (!edit.history || !edit.el) return FAIL_MEMORY(err);
    history(edit.history, &(HistEvent){0}, H_SETSIZE, HISTORY_LENGTH);
    history(edit.history, &(HistEvent){0}, H_SETUNIQUE, 1);
    el_set(edit.el, EL_HIST, history, edit.history);
    el_set(edit.el, EL_PROMPT, get_prompt);
    el_wset(edit.el, EL_GETCFN, get_character);
    bind_keys(edit.el);
    el_set(edit.el, EL_EDITMODE, 1);

    /* What is typed or pasted during an answer waits, unseen and unchanged, for the next prompt. */
    el_set(edit.el, EL_SETTY, "-d", "-icrnl", "-inlcr", NULL);
    el_set(edit.el, EL_SETTY, "-x", "-icrnl", "-echo", "-icanon", NULL);
    editor.edited = true;
    return QUERN_OK;
}

static void close_edited(void) {
    if (edit.el) el_end(edit.el);
    if (edit.history) history_end(edit.history);
    for (size_t i = 0; i < BUFFER_COUNT(edit.pastes, Paste); i++)
        free(((Paste *)edit.pastes.data)[i].text.data);
    free(edit.pastes.data);
}

#else
#define open_edited(err) QUERN_OK
#define close_edited() (void)0
#define read_edited_line read_plain_line
#define accept_edited(message) (void)0
#endif

QuernStatus editor_open(const EditorParams *params, QuernError *err) {
    editor.params = *params;
    TRY(terminal_open(err));
    if (!isatty(STDIN_FILENO)) return QUERN_OK;
    editor.screen = !isatty(STDERR_FILENO) && isatty(STDOUT_FILENO) ? stdout : stderr;
    editor.params.color &= use_color(editor.screen);
    return params->plain ? QUERN_OK : open_edited(err);
}

void editor_close(void) {
    close_edited();
    terminal_close();
}

/* Adds a line, and returns whether the message goes on. */
static bool read_line(const char *prompt, Buffer *message) {
    const size_t start = message->size;
    if (editor.params.color) editor_show("\033[32m");
    if (editor.edited)
        read_edited_line(prompt, message);
    else
        read_plain_line(prompt, message);
    if (editor.params.color) editor_show("\033[0m");
    if (terminal_interrupted() || message->failed || message->size > editor.params.limit)
        return false;

    const uint8_t last = message->size > start ? message->data[message->size - 1] : 0;
    const bool is_marked = last == '\\' || (last == '/' && editor.params.multiline);
    message->size -= is_marked;
    if (editor.ended || is_marked == editor.params.multiline) return false;
    buffer_add(message, "\n", 1);
    return true;
}

static bool terminate(Buffer *text) {
    char *end = buffer_room(text, 1);
    if (end) *end = 0;
    return end && !text->failed;
}

QuernStatus editor_read(const char *prompt, Buffer *message, Entry *entry, QuernError *err) {
    message->size = 0;
    terminal_forget_interrupt();
    while (!editor.ended && read_line(prompt, message)) prompt = "  ";
    if (editor.error) {
        errno = editor.error;
        return FAIL_ERRNO(err, "standard input");
    }
    if (!terminate(message)) return FAIL_MEMORY(err);
    if (editor.edited) accept_edited(message);
    if (!terminate(message)) return FAIL_MEMORY(err);
    if (message->size > editor.params.limit)
        return FAIL(err, QUERN_ERR_FULL, "standard input: a message of more than %zu bytes",
                    editor.params.limit);
    *entry = editor.ended && !message->size ? ENTRY_END : ENTRY_MESSAGE;
    if (terminal_interrupted()) *entry = ENTRY_CANCELLED;
    return QUERN_OK;
}
