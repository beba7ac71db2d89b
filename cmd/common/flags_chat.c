#include "common/generation.h"

#define FLAG(field) (&generation_flags.field)

const Option chat_options[] = {
    {.names = "--chat -cnv --conversation",
     OPT_SET(FLAG(chat)),
     .help = "answer the prompt as a user's message, through the model's chat template; on a "
             "terminal with no prompt, hold a conversation"},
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
     .value = "JINJA",
     OPT_STRING(FLAG(template)),
     .help = "a template to use in the place of the model's, or chatml"},
    {.names = "--chat-template-file",
     .value = "FILE",
     OPT_STRING(FLAG(template_file)),
     .complete = COMPLETE_FILE,
     .help = "read it from a file"},
    {.names = "--chat-template-kwargs",
     .value = "JSON",
     OPT_STRING(FLAG(template_variables)),
     .help = "an object of more variables for the template, such as enable_thinking"},
    {.names = "--jinja", OPT_ACCEPTED, .help = "no effect: templates are always run as Jinja"},
    {.names = "--simple-io", OPT_ACCEPTED, .help = "no effect: input and output are always plain"},
    {0},
};

const char chat_manual[] =
    "With --chat the prompt is a user's message, and the model's template lays it out. The "
    "spelling of a control token in it or in the system message stays text. The answer is written "
    "as it comes, with any reasoning.\n\n"
    "With no prompt and a terminal on standard input, each line is a message, and one that ends "
    "with a backslash goes on in the next. Ctrl-D ends the conversation, and so does a full "
    "context. The cache is kept from turn to turn. -n, --stop and a constraint apply to each "
    "answer, and --json writes an object for each.";
