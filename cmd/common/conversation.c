/* Taking turns with the user: messages, commands, and Ctrl-C. A turn that gives no answer leaves
 * the conversation as it was. */
#include "common/conversation.h"

#include <limits.h>
#include <stdlib.h>
#include <unistd.h>

#include "cli/escape.h"
#include "common/line_editor.h"
#include "common/terminal.h"
#include "run/context.h"

typedef struct Conversation {
    Generator *g;
    GeneratorTurn *turn;
    Transcript transcript; /* without a template */
    size_t n_opening;      /* with one, the messages that /clear keeps */
    Buffer waiting;        /* text that will open the next message */
    bool has_answer, is_over;
    int status; /* as in a shell, that of the last turn or command */
} Conversation;

bool generator_check_interrupt(Generator *g) {
    if (g->gen.finish || !terminal_interrupted()) return g->interrupted;
    g->gen.finish = FINISH_LIMIT;
    g->interrupted = true;
    return true;
}

/* Ctrl-C is noticed between batches, and one of a single pass is no slower than a longer one. */
int32_t generator_batch_size(const Generator *g, int32_t limit) {
    return g->converses ? MIN(limit, qn_context_capacity(g->ctx)->rows) : limit;
}

/* A person can try something else, but a script's next lines count on this one. */
static int fail(Conversation *c, const QuernError *err) {
    c->is_over |= err->status == QUERN_ERR_MEMORY || !isatty(STDIN_FILENO);
    return report_error(err);
}

static void keep_messages(json_t *messages, size_t count) {
    while (json_array_size(messages) > count)
        json_array_remove(messages, json_array_size(messages) - 1);
}

/* A template may rewrite earlier turns, so the cache is cut to where the tokens still agree. The
 * prompt's last token is always run, for its logits. */
static QuernStatus start_turn(Generator *g, QuernError *err) {
    TRY(qn_prompt_check_not_empty(g->prompt, err));
    if (g->chat) TRY(generator_shorten_conversation(g, err));
    if (g->prompt.length <= g->length) { /* or it is refused, and the cache is still of use */
        const Prompt reusable = qn_prompt_prefix(g->prompt, g->prompt.length - 1);
        g->n_cached = quern_sequence_cut(g->ctx, 0, qn_prompt_common(g->gen.sequence, reusable));
    }
    g->prompt_seconds = 0;
    g->interrupted = false;
    const QuernStatus status = generator_restart(g, err);
    if (status == QUERN_ERR_FULL)
        qn_error_hint(err, "the message was dropped; /clear makes room, and so does a larger -c");
    return status;
}

/* Answers `prompt`, and returns an exit status. */
static int answer(Conversation *c, bool *answered) {
    Generator *g = c->g;
    QuernError err;
    if (start_turn(g, &err)) return fail(c, &err);
    const int status = c->turn(g);
    if (status && (!g->gen.finish || !flush_output() || !isatty(STDIN_FILENO))) {
        c->is_over = true;
        return status;
    }
    if (g->interrupted && !g->gen.n_predicted) {
        report_note("stopped before the answer, so the conversation is as it was");
        return status;
    }
    if (g->chat ? generator_remember_answer(g, &err)
                : transcript_remember_answer(&c->transcript, g, &err))
        return fail(c, &err);
    *answered = c->has_answer = true;
    c->is_over = generation_flags.single_turn;
    if (g->gen.finish == FINISH_CONTEXT) report_note("/clear starts a new conversation");
    return status;
}

/* Answers `prompt_text`, or the previous message again. */
static int take_turn(Conversation *c, bool again) {
    Generator *g = c->g;
    QuernError err;
    json_t *before = json_copy(g->messages);
    QuernStatus status;
    if (!g->chat) {
        status = (again ? transcript_ask_again : transcript_ask)(&c->transcript, g, &err);
    } else if (!before) {
        status = FAIL_MEMORY(&err);
    } else if (again) {
        keep_messages(g->messages, json_array_size(g->messages) - 1);
        status = generator_lay_out(g, &err);
    } else {
        status = generator_ask(g, &err);
    }
    bool answered = false;
    const int result = status ? fail(c, &err) : answer(c, &answered);
    if (before && !answered) {
        json_decref(g->messages);
        g->messages = json_incref(before);
        if (!again) pictures_keep(&g->pictures, qn_chat_pictures(before, NULL));
    }
    json_decref(before);
    return result;
}

static int send_message(Conversation *c, Buffer *typed) {
    Generator *g = c->g;
    if (generation_flags.escape) typed->size = unescape((char *)typed->data, typed->size);
    Buffer text = c->waiting;
    c->waiting = (Buffer){0};
    buffer_add(&text, typed->data, typed->size);
    free(g->prompt_text.bytes);
    g->prompt_text = (Bytes){(char *)text.data, text.size};
    if (text.failed) return fail(c, &(QuernError){QUERN_ERR_MEMORY, "out of memory", ""});
    if (text.size && c->transcript.suffix.size) editor_show(c->transcript.suffix.bytes);
    return take_turn(c, false);
}

static void hold_for_message(Conversation *c, Bytes text) {
    if (!text.size) return;
    buffer_add(&c->waiting, text.bytes, text.size);
    buffer_add(&c->waiting, "\n\n", text.bytes[text.size - 1] == '\n' ? 1 : 2);
}

/* Commands return an exit status. */
typedef int Command(Conversation *c, const char *operand);

static int run_exit(Conversation *c, const char *operand) {
    (void)operand;
    c->is_over = true;
    return c->status;
}

static int run_clear(Conversation *c, const char *operand) {
    (void)operand;
    QuernError err;
    keep_messages(c->g->messages, c->n_opening);
    if (transcript_clear(&c->transcript, &err)) return fail(c, &err);
    c->waiting.size = 0;
    pictures_keep(&c->g->pictures, 0);
    c->has_answer = false;
    report_note("the conversation starts again");
    return EXIT_OK;
}

static int run_regen(Conversation *c, const char *operand) {
    (void)operand;
    if (!c->has_answer)
        return fail(c, &(QuernError){QUERN_ERR_ARGUMENT, "/regen: there is no answer yet", ""});
    sampling_flags.given.base.seed++; /* the same one would give the same answer */
    return take_turn(c, true);
}

/* So long that one which is cut short is still too long to open. */
typedef char TypedPath[2 * PATH_MAX];

static QuernStatus expand_path(TypedPath path, const char *command, const char *name,
                               QuernError *err) {
    if (!*name || !strcmp(name, "-"))
        return FAIL(err, QUERN_ERR_ARGUMENT, "%s: needs a file", command);
    const char *home = strncmp(name, "~/", 2) ? NULL : getenv("HOME");
    snprintf(path, sizeof(TypedPath), "%s%s", home ? home : "", home ? name + 1 : name);
    return QUERN_OK;
}

static QuernStatus read_attachment(Generator *g, const char *name, Bytes *text, QuernError *err) {
    TypedPath path;
    TRY(expand_path(path, "/read", name, err));
    TRY(generator_read_file(g, input_read_settings, path, MAX_PROMPT_BYTES, text, err));
    json_t *string = json_stringn(text->bytes, text->size);
    const bool is_valid = string;
    json_decref(string);
    return is_valid ? QUERN_OK : FAIL(err, QUERN_ERR_FORMAT, "%.900s: not valid UTF-8", path);
}

static int run_read(Conversation *c, const char *name) {
    Bytes text = {0};
    QuernError err;
    const QuernStatus status = read_attachment(c->g, name, &text, &err);
    if (!status) hold_for_message(c, text);
    free(text.bytes);
    if (status) return fail(c, &err);
    report_note("%s: its %zu bytes will open the next message", name, text.size);
    return EXIT_OK;
}

static int run_image(Conversation *c, const char *name) {
    Generator *g = c->g;
    if (!g->chat)
        return fail(c, &(QuernError){QUERN_ERR_UNSUPPORTED, "/image: needs a chat template", ""});
    TypedPath path;
    QuernError err;
    if (expand_path(path, "/image", name, &err) ||
        generator_add_picture(g, &g->pictures, path, &err))
        return fail(c, &err);
    report_note("%s: will open the next message", name);
    return EXIT_OK;
}

static Command run_help;

static const struct {
    const char *name, *operand, *help;
    Command *run;
} commands[] = {
    {"/exit", "", "end the conversation, as Ctrl-D does", run_exit},
    {"/clear", "", "forget it, but for the system message", run_clear},
    {"/regen", "", "answer the last message again, with the next seed", run_regen},
    {"/read", "FILE", "open the next message with a text file", run_read},
    {"/image", "FILE", "open it with a picture", run_image},
    {"/help", "", "show this", run_help},
};

static int run_help(Conversation *c, const char *operand) {
    (void)c, (void)operand;
    for (size_t i = 0; i < COUNT(commands); i++)
        fprintf(stderr, "%-6s %-5s %s\n", commands[i].name, commands[i].operand, commands[i].help);
    fprintf(stderr, "Ctrl-C stops an answer. A line that ends with \\ %s.\n",
            chat_flags.multiline ? "ends the message" : "goes on in the next");
    return EXIT_OK;
}

/* Anything else that starts with a slash, such as a path or a comment in C, is a message. */
static Command *find_command(Buffer *typed, const char **operand) {
    char *line = (char *)typed->data;
    size_t size = typed->size;
    while (size && (line[size - 1] == ' ' || line[size - 1] == '\n')) size--;
    if (strcspn(line, "\n") < size) return NULL;
    const Text name = {line, strcspn(line, " \n")};
    for (size_t i = 0; i < COUNT(commands); i++) {
        if (!text_equal(name, text_of(commands[i].name))) continue;
        if (name.size < size && !*commands[i].operand) return NULL;
        line[size] = 0;
        *operand = line + name.size + strspn(line + name.size, " ");
        return commands[i].run;
    }
    return NULL;
}

/* Without a template the user writes on after the reverse prompt and the prefix. */
static QuernStatus read_entry(const Conversation *c, Buffer *typed, Entry *entry, QuernError *err) {
    const Transcript *t = &c->transcript;
    Buffer prompt = {0};
    const size_t skipped =
        t->cue.size && t->cue.data[0] == '\n'; /* the answer has ended its line */
    if (t->cue.size) buffer_add(&prompt, t->cue.data + skipped, t->cue.size - skipped);
    buffer_add(&prompt, t->prefix.bytes, t->prefix.size);
    if (!prompt.size) buffer_add(&prompt, "> ", 2);
    buffer_add(&prompt, "", 1);
    const QuernStatus status =
        prompt.failed ? FAIL_MEMORY(err) : editor_read((char *)prompt.data, typed, entry, err);
    free(prompt.data);
    return status;
}

/* The prompt is answered at once, unless it or a flag says that the user speaks first. */
static int open_conversation(Conversation *c) {
    Generator *g = c->g;
    if (!g->prompt_text.size) return EXIT_OK;
    if (g->chat && chat_flags.interactive_first) hold_for_message(c, g->prompt_text);
    if (chat_flags.interactive_first || c->transcript.cue.size) return EXIT_OK;
    if (!g->chat) g->prompt_text.size = 0; /* it is in the transcript */
    return take_turn(c, false);
}

static int converse(Conversation *c) {
    if (isatty(STDIN_FILENO))
        report_note("Ctrl-C stops an answer, Ctrl-D or /exit ends the conversation; see /help");
    c->status = open_conversation(c);
    Buffer typed = {0};
    while (!c->is_over) {
        QuernError err;
        Entry entry;
        if (read_entry(c, &typed, &entry, &err)) {
            c->status = report_error(&err);
            break;
        }
        if (entry == ENTRY_END) break;
        if (entry == ENTRY_CANCELLED) {
            if (!typed.size) report_note("Ctrl-D or /exit ends the conversation");
            continue;
        }
        /* Without a template, an empty line lets the model go on. */
        const char *operand;
        Command *command = find_command(&typed, &operand);
        const bool is_blank = strspn((char *)typed.data, " \t\n") == typed.size;
        const bool has_picture =
            pictures_in(&c->g->pictures).count > qn_chat_pictures(c->g->messages, NULL);
        if (command)
            c->status = command(c, operand);
        else if (!is_blank || c->waiting.size || has_picture || c->transcript.ids.size)
            c->status = send_message(c, &typed);
    }
    free(typed.data);
    return c->status;
}

int generator_take_turns(Generator *g, GeneratorTurn *turn) {
    if (!g->converses) return turn(g);
    Conversation c = {.g = g, .turn = turn, .n_opening = json_array_size(g->messages)};
    const EditorParams params = {.plain = chat_flags.simple_io,
                                 .multiline = chat_flags.multiline,
                                 .color = option_given("--color") && chat_flags.color != SWITCH_OFF,
                                 .limit = MAX_PROMPT_BYTES};
    QuernError err;
    QuernStatus failure = g->chat ? QUERN_OK : transcript_open(&c.transcript, g, &err);
    if (!failure) failure = editor_open(&params, &err);
    const int status = failure ? report_error(&err) : converse(&c);
    editor_close();
    transcript_free(&c.transcript);
    free(c.waiting.data);
    return status;
}
