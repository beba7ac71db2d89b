/* --chat: a prompt from messages. */
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "cli/escape.h"
#include "common/conversation.h"

static const GenerationFlags *const flags = &generation_flags;

static bool has_affixes(void) {
    return chat_flags.in_prefix || chat_flags.in_suffix || chat_flags.in_prefix_bos;
}

/* A variable of the environment is no reason to turn a plain prompt into a message. */
static bool asks_for_template(void) {
    return flags->chat || flags->system || flags->system_file || flags->template ||
           flags->template_file || flags->template_variables ||
           (chat_flags.reasoning != SWITCH_AUTO && option_typed("--reasoning")) ||
           (chat_flags.reasoning_budget == 0 && option_typed("--reasoning-budget"));
}

/* As in llama-mtmd-cli: a model that sees was taught to do so through its template. */
static bool is_for_pictures(void) {
    return !flags->no_chat && !flags->prompts_file && !flags->prompt_ids &&
           (flags->images.count || option_typed("--mmproj"));
}

/* Whether -cnv goes on after its prompt. In a script that wants the answer, it must not wait. */
static bool is_attended(void) {
    return isatty(STDOUT_FILENO) && tcgetpgrp(STDIN_FILENO) == getpgrp() && !cli.json &&
           !flags->single_turn && !flags->logits_file && !generation_stdin_readers();
}

static int check_interactive(Generator *g) {
    const bool has_prompt = flags->prompt || flags->prompt_file;
    const char *conflict = flags->prompt_ids     ? "--prompt-ids"
                           : flags->prompts_file ? "--prompts"
                           : flags->logits_file  ? "--logits"
                                                 : NULL;
    if (conflict)
        return report_usage("%s: conflicts with -i and the flags that imply it", conflict);
    if (generation_stdin_readers() > !has_prompt)
        return report_usage("-: with -i, standard input is for the user's turns");
    g->converses = true;
    return EXIT_OK;
}

int generator_check_chat(Generator *g) {
    if (has_affixes() && asks_for_template())
        return report_usage("--in-prefix, --in-suffix and --in-prefix-bos: take the place of a "
                            "template, so conflict with --chat and the flags that imply it");
    generation_flags.chat = asks_for_template() || (chat_flags.conversation && !has_affixes());
    if (flags->system && flags->system_file)
        return report_usage("--system and --system-file: give only one of them");
    if (flags->template && flags->template_file)
        return report_usage("--chat-template and --chat-template-file: give only one of them");
    if (flags->chat && (flags->no_chat || flags->prompt_ids))
        return report_usage("%s: conflicts with --chat and the flags that imply it",
                            flags->no_chat ? "-no-cnv" : "--prompt-ids");
    chat_flags.interactive |= chat_flags.interactive_first || has_affixes();
    if (chat_flags.interactive) return check_interactive(g);

    if (flags->prompt_ids || flags->prompts_file) return EXIT_OK;
    if (flags->prompt || flags->prompt_file) {
        g->converses = chat_flags.conversation && is_attended();
        return EXIT_OK;
    }
    g->converses = isatty(STDIN_FILENO);
    if (g->converses && (!(flags->chat || is_for_pictures()) || flags->logits_file))
        return report_usage("no prompt: give -p TEXT or -f FILE, or pipe one in");
    return EXIT_OK;
}

void generator_close_chat(Generator *g) {
    json_decref(g->messages);
    json_decref(g->variables);
    qn_chat_close(g->chat);
}

static QuernStatus open_template(Generator *g, QuernError *err) {
    const char *given = flags->template;
    if (given && qn_chat_check_name(text_of(given), err)) {
        qn_error_prefix(err, "--chat-template");
        qn_error_hint(err, "--chat-template-file reads a file");
        return err->status;
    }
    Bytes file = {0};
    if (flags->template_file)
        TRY(generator_read_file(g, input_read_settings, flags->template_file, MAX_PROMPT_BYTES,
                                &file, err));
    const Text source = given ? (Text){given, strlen(given)} : (Text){file.bytes, file.size};
    const QuernStatus status = qn_chat_open(&g->chat, g->vocab, source, err);
    if (status && flags->template_file) qn_error_prefix(err, flags->template_file);
    if (status && !source.data) qn_error_hint(err, "--chat-template-file gives it another");
    free(file.bytes);
    return status;
}

static QuernStatus set_default(Generator *g, const char *name, bool value, QuernError *err) {
    if (json_object_get(g->variables, name)) return QUERN_OK;
    return json_object_set_new(g->variables, name, json_boolean(value)) ? FAIL_MEMORY(err)
                                                                        : QUERN_OK;
}

/* A constraint holds from the first token, so the template must not leave a thought open. */
static QuernStatus read_variables(Generator *g, QuernError *err) {
    json_error_t error;
    g->variables = json_loads(flags->template_variables ? flags->template_variables : "{}",
                              JSON_REJECT_DUPLICATES, &error);
    if (!json_is_object(g->variables))
        return FAIL(err, QUERN_ERR_FORMAT, "--chat-template-kwargs: not a JSON object%s%s",
                    g->variables ? "" : ": ", g->variables ? "" : error.text);
    if (option_given("--reasoning-preserve") || option_given("--no-reasoning-preserve"))
        TRY(set_default(g, "preserve_reasoning", chat_flags.preserve_reasoning, err));
    if (g->constraint.bytes || chat_flags.reasoning_budget == 0)
        return set_default(g, "enable_thinking", false, err);
    if (chat_flags.reasoning == SWITCH_AUTO) return QUERN_OK;
    return set_default(g, "enable_thinking", chat_flags.reasoning == SWITCH_ON, err);
}

static QuernStatus make_content(json_t **content, const char *role, Bytes text, QuernError *err) {
    *content = json_stringn(text.size ? text.bytes : "", text.size);
    return *content ? QUERN_OK : FAIL(err, QUERN_ERR_FORMAT, "%s message: not valid UTF-8", role);
}

static QuernStatus add_system(Generator *g, QuernError *err) {
    Bytes text;
    if (flags->system) {
        TRY(generation_copy_text(&text, flags->system, err));
    } else {
        TRY(generator_read_file(g, input_read_text, flags->system_file, MAX_PROMPT_BYTES, &text,
                                err));
        if (flags->escape) text.size = unescape(text.bytes, text.size);
    }
    json_t *content;
    const QuernStatus status = make_content(&content, "system", text, err);
    free(text.bytes);
    TRY(status);
    json_t *message = json_pack("{ss so}", "role", "system", "content", content);
    return json_array_append_new(g->messages, message) ? FAIL_MEMORY(err) : QUERN_OK;
}

QuernStatus generator_open_chat(Generator *g, QuernError *err) {
    /* As in llama-completion, -i takes the model's template unless a flag stands in for that. */
    if ((chat_flags.interactive || is_for_pictures()) && !flags->no_chat && !has_affixes())
        generation_flags.chat |= qn_chat_has_template(g->vocab);
    if (!flags->chat) return QUERN_OK;
    TRY(open_template(g, err));
    TRY(read_variables(g, err));
    g->messages = json_array();
    if (!g->messages) return FAIL_MEMORY(err);
    return flags->system || flags->system_file ? add_system(g, err) : QUERN_OK;
}

QuernStatus generator_ask(Generator *g, QuernError *err) {
    const size_t n_waiting = pictures_in(&g->pictures).count - qn_chat_pictures(g->messages, NULL);
    const Bytes text = g->prompt_text;
    json_t *content;
    TRY(make_content(&content, "user", text, err));
    if (json_array_append_new(g->messages, message_with_pictures(content, n_waiting)))
        return FAIL_MEMORY(err);
    if (n_waiting && text.size && memmem(text.bytes, text.size, MEDIA_MARKER, strlen(MEDIA_MARKER)))
        report_warning(MEDIA_MARKER ": is only text in a message, whose pictures come first");
    return generator_lay_out(g, err);
}

QuernStatus generator_render(const Generator *g, const json_t *messages, Prompt *prompt,
                             ReplyStart *start, QuernError *err) {
    const ChatRequest request = {.messages = messages,
                                 .variables = g->variables,
                                 .closes_reasoning = chat_flags.reasoning_budget == 0};
    const Pictures pictures = {pictures_in(&g->pictures).each, qn_chat_pictures(messages, NULL)};
    ChatPrompt rendered;
    TRY(qn_layout_chat(&g->tower.layout, g->chat, &request, pictures, prompt, &rendered, err));
    *start = rendered.start;
    qn_chat_prompt_free(&rendered);
    return QUERN_OK;
}

QuernStatus generator_lay_out(Generator *g, QuernError *err) {
    qn_prompt_free(&g->prompt);
    TRY(generator_render(g, g->messages, &g->prompt, &g->reply_start, err));
    if (g->grammar) g->reply_start = REPLY_CONTENT;
    if (!g->prompt.length) return FAIL(err, QUERN_ERR_FORMAT, "chat template: it wrote nothing");
    return QUERN_OK;
}

/* The template decides what to keep of the reasoning. */
QuernStatus generator_remember_answer(Generator *g, QuernError *err) {
    Reply *reply;
    ReplyParts parts;
    TRY(qn_reply_new(&reply, g->reply_start, NULL, err));
    const TextStream *answer = &g->gen.stream;
    const Text text = {answer->size ? answer->text : "", answer->size};
    QuernStatus status = qn_reply_feed(reply, text, true, &parts, err);
    if (!status) {
        json_t *message = json_pack("{ss so}", "role", "assistant", "content",
                                    json_bytes(parts.content.data, parts.content.size));
        if (json_array_append_new(g->messages, message) ||
            (parts.reasoning.size &&
             json_object_set_new(message, "reasoning_content",
                                 json_bytes(parts.reasoning.data, parts.reasoning.size))))
            status = FAIL_MEMORY(err);
    }
    qn_reply_free(reply);
    return status;
}
