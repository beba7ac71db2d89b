/* Reading the user's messages from standard input: through libedit on a terminal, and otherwise as
 * plain lines. There is one editor in a process. */
#pragma once

#include "base/buffer.h"
#include "base/error.h"

typedef struct EditorParams {
    bool plain;     /* read plain lines on a terminal too */
    bool multiline; /* a message goes on until a line ends with \ or /, and not while they do */
    bool color;     /* of what is typed, where the terminal wants colour */
    size_t limit;   /* on a message's bytes */
} EditorParams;

/* Close it even after a failure. */
QuernStatus editor_open(const EditorParams *params, QuernError *err);
void editor_close(void);

/* Shows text beside what is typed, and so not in a pipe or a file. */
void editor_show(const char *text);

typedef enum Entry { ENTRY_MESSAGE, ENTRY_CANCELLED, ENTRY_END } Entry;

/* Shows the prompt, and replaces `message` with the next one. That may be empty, and is terminated
 * though its size does not count that. */
QuernStatus editor_read(const char *prompt, Buffer *message, Entry *entry, QuernError *err);
