#include "common/conversation.h"

ChatFlags chat_flags;

QuernStatus parse_auto_switch(void *target, const char *value, QuernError *err) {
    int32_t index; /* among llama.cpp's spellings, which come in threes */
    if (parse_choice(value,
                     CHOICES("auto", "on", "off", "-1", "1", "0", "auto", "true", "false", "auto",
                             "enabled", "disabled"),
                     &index, err))
        return parse_choice(value, CHOICES("auto", "on", "off"), target, err);
    *(int32_t *)target = index % 3;
    return QUERN_OK;
}

#define FLAG(field) (&generation_flags.field)

const Option chat_options[] = {
    {.names = "--chat",
     OPT_SET(FLAG(chat)),
     .help = "answer the prompt as a user's message, through the model's chat template; on a "
             "terminal with no prompt, hold a conversation"},
    {.names = "-cnv --conversation",
     OPT_SET(&chat_flags.conversation),
     .help = "the same, but on a terminal a prompt is the conversation's first message"},
    {.names = "-no-cnv --no-conversation",
     OPT_SET(FLAG(no_chat)),
     .help = "apply no template (the default)"},
    {.names = "-st --single-turn",
     OPT_SET(FLAG(single_turn)),
     .help = "end a conversation after one answer"},
    {.names = "--system -sys --system-prompt",
     .value = "TEXT",
     OPT_STRING(FLAG(system)),
     .help = "the system message; this and the next four imply --chat"},
    {.names = "--system-file -sysf --system-prompt-file",
     .value = "FILE",
     OPT_STRING(FLAG(system_file)),
     .complete = COMPLETE_FILE,
     .help = "read it from a file"},
    {.names = "--chat-template",
     .value = "TEMPLATE",
     OPT_STRING(FLAG(template)),
     .help = "Jinja to use in the place of the model's, or a name such as chatml, llama3 or gemma"},
    {.names = "--chat-template-file",
     .value = "FILE",
     OPT_STRING(FLAG(template_file)),
     .complete = COMPLETE_FILE,
     .help = "read it from a file"},
    {.names = "--chat-template-kwargs",
     .value = "JSON",
     OPT_STRING(FLAG(template_variables)),
     .help = "an object of more variables for the template, such as enable_thinking"},
    {.names = "-rea --reasoning",
     .value = "MODE",
     OPT_CALL(parse_auto_switch, &chat_flags.reasoning),
     .choices = CHOICES("auto", "on", "off"),
     .help = "whether the template asks the model to reason; on and off imply --chat"},
    {.names = "--reasoning-budget",
     .value = "N",
     OPT_INT(&chat_flags.reasoning_budget, -1, 0),
     .initial = "-1",
     .help = "0 turns reasoning off, and closes any that the template opens; -1 sets no limit"},
    {.names = "--reasoning-preserve",
     OPT_SET(&chat_flags.preserve_reasoning),
     .help = "ask the template to keep the reasoning of earlier turns"},
    {.names = "--no-reasoning-preserve",
     OPT_CLEAR(&chat_flags.preserve_reasoning),
     .help = "ask it to drop that"},
    {.names = "-i --interactive",
     OPT_SET(&chat_flags.interactive),
     .help = "take turns after the prompt, from a pipe too; with the model's template if it has "
             "one, unless -no-cnv is given"},
    {.names = "-if --interactive-first",
     OPT_SET(&chat_flags.interactive_first),
     .help = "the same, but the user writes first"},
    {.names = "--in-prefix",
     .value = "TEXT",
     OPT_STRING(&chat_flags.in_prefix),
     .help = "put this before the user's text; this and the next two imply -i, with no template"},
    {.names = "--in-suffix",
     .value = "TEXT",
     OPT_STRING(&chat_flags.in_suffix),
     .help = "put this after it"},
    {.names = "--in-prefix-bos",
     OPT_SET(&chat_flags.in_prefix_bos),
     .help = "put BOS before the prefix"},
    {.names = "-mli --multiline-input",
     OPT_SET(&chat_flags.multiline),
     .help = "a message goes on until a line ends with \\ or /"},
    {.names = "--simple-io",
     OPT_SET(&chat_flags.simple_io),
     .help = "read plain lines from a terminal, with no editor"},
    {.names = "-co --color",
     .value = "[on|off|auto]",
     .bare = "on",
     OPT_CALL(parse_auto_switch, &chat_flags.color),
     .choices = CHOICES("on", "off", "auto"),
     .help = "show in colour what the user types on a terminal"},
    {0},
};

const char chat_manual[] =
    "With --chat the prompt is a user's message, and the model's template lays it out. The "
    "spelling of a control token in it or in the system message stays text. The answer is written "
    "as it comes, with any reasoning. docs/chat.md lists the templates that have names.\n\n"
    "With no prompt and a terminal on standard input, or with -i, each line is a message, and one "
    "that ends with a backslash goes on in the next. A terminal has editing, a history that is "
    "never written to disk, and takes a paste as part of one message. Ctrl-C stops an answer, "
    "which stays in the conversation as far as it got. These lines are commands:\n\n"
    "  /exit        end the conversation, as Ctrl-D does\n"
    "  /clear       forget it, but for the system message\n"
    "  /regen       answer the last message again, with the next seed\n"
    "  /read FILE   open the next message with a text file\n"
    "  /image FILE  open it with a picture\n"
    "  /help        list them\n\n"
    "The cache is kept from turn to turn. -n, --stop and a constraint apply to each answer, and "
    "--json writes an object for each. A message that is refused ends the run only if it came from "
    "a pipe or a file. The exit status is that of the last turn or command.\n\n"
    "With -i and no template, the user and the model extend one text. The model hands back at a "
    "reverse prompt (-r), at its end token or after -n tokens, and an empty line lets it go on.";
