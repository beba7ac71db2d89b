/* Standard input during a conversation: its bytes, the signals that a keyboard sends, and putting
 * a terminal back as it was however the process ends or is suspended. */
#pragma once

#include "base/error.h"

/* If standard input is a terminal, from now on Ctrl-C is noted and does not end the process. */
QuernStatus terminal_open(QuernError *err);

/* Saves the terminal's modes, which the caller may then change, and asks for bracketed paste.
 * `screen` is a descriptor that writes to it. */
void terminal_hold(int screen);

/* Undoes the two above. */
void terminal_close(void);

/* Whether Ctrl-C was pressed. Forgetting it drops what was typed before it too. */
bool terminal_interrupted(void);
void terminal_forget_interrupt(void);

enum {
    KEY_END = -1,
    KEY_FAILED = -2,    /* with errno */
    KEY_INTERRUPT = -3, /* for as long as terminal_interrupted() */
    KEY_REDRAW = -4,    /* the process was resumed, or the window has another size */
};

/* Waits for a byte, or for one of those. */
int terminal_read(void);
