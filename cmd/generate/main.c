#include "common/generation.h"
#include "prompts.h"

static QuernStatus decode(Generator *g, QuernError *err) {
    while (!g->gen.finish) {
        if (g->gen.n_predicted) TRY(generator_step(g, err));
        TRY(generator_emit(g, quern_logits(g->ctx, -1), err));
    }
    return QUERN_OK;
}

static int take_turn(Generator *g) {
    QuernError err;
    if (generator_read_prompt(g, &err) || generator_decode(g, decode, &err))
        return report_error(&err);
    return generator_finish(g);
}

static int run(int n_operands, char **operands) {
    (void)n_operands, (void)operands;
    if (prompts_wanted()) return run_prompts();
    Generator g;
    QuernError err;
    int status = generator_open(&g);
    if (!status && generator_load(&g, &err)) status = report_error(&err);
    if (!status) status = generator_take_turns(&g, take_turn);
    generator_close(&g);
    return status;
}

static const Section sections[] = {
    {"The prompt",
     "The prompt is taken byte for byte, a file's last newline included, up to 64 MiB. Given both, "
     "-p and -f are joined in that order, with nothing between them. Backslashes "
     "are text unless -e is given; llama.cpp's default is the opposite. The spelling of a control "
     "token, such as <|im_start|>, is read as that token, and a BOS token is added if the model "
     "wants one. No chat template is applied without --chat.\n\n"
     "With --prompt-ids a model runs even if its vocabulary is missing or unsupported. The output "
     "is then the new ids, parted by commas, and no token ends the text."},
    {"Chat", chat_manual},
    {"Pictures",
     "--image makes the prompt a user's message that starts with the pictures, if the model has a "
     "chat template. With -no-cnv the prompt is raw: each <__media__> in it, or the model's own "
     "placeholder, stands for the next picture, and without any the pictures come first. A value "
     "that names no file is read as a list parted by commas, and - is standard input.\n\n"
     "A GGUF model needs its vision file, from -mm or -hf, and a checkpoint folder has its own "
     "tower. A picture is encoded once for a conversation, and not at all if --prompt-cache has "
     "it. docs/images.md has the families and the limits."},
    {"Many prompts", prompts_manual},
    {"Constraints",
     "A grammar in llama.cpp's GBNF, or a JSON Schema, bans every token that would lead outside it "
     "before the samplers run. The text ends only where the grammar does, unless -n, --stop or "
     "the context cuts it off. The model does not see the constraint, so describe it in the prompt "
     "too. With --chat the template is told not to open with reasoning.\n\n"
     "A keyword of a schema that cannot be honoured is refused by name, and a $ref is never "
     "fetched. Keys come in the order of the schema, and one that lists properties gets no others "
     "unless additionalProperties asks for them. docs/grammars.md has the rules and the limits."},
    {"The context",
     "A prompt that is longer than the context is an error, and is never cut. If the context fills "
     "before the -n tokens that were asked for, the text so far is written and the exit status is "
     "1. Without -n it is a warning.\n\n"
     "With --context-shift the text goes on instead. Half of what follows the --keep tokens is "
     "dropped and the rest is read again, so the logits are those of a new run on the shortened "
     "text. In a conversation --keep counts in the first turn's prompt."},
    {"The prompt cache",
     "--prompt-cache reuses as much of the prompt's start as the file has, and then saves the "
     "prompt. The output is that of a run without it. An empty prompt stands for the file's whole "
     "text. A cache that is damaged, or of another model or cache type, is named in a warning and "
     "replaced. Any other file is refused and left as it is. docs/context.md has the details."},
    {"Sampling", sampling_manual},
    {"Output",
     "The text is always valid UTF-8, with U+FFFD for each byte that is not part of a whole "
     "character. On a terminal, and only there, controls are escaped and a newline is added. With "
     "--json it is one object:\n\n"
     "  text       the continuation, without any stop string\n"
     "  tokens     the new ids, with those that ended the text\n"
     "  n_prompt   the number of tokens in the prompt\n"
     "  n_cached   with --prompt-cache, those of them that came from the file\n"
     "  n_dropped  with --context-shift, the tokens that were dropped\n"
     "  ending     eos, stop, limit, context or interrupted\n"
     "  seed       the seed in use\n"
     "  prompt_ts  prompt tokens per second\n"
     "  gen_ts     new tokens per second, after the first\n\n"
     "A prompt with pictures adds n_tiles, and n_tiles_encoded for those that the tower had to "
     "read. Their time counts in prompt_ts."},
    {0},
};

static const Example examples[] = {
    {"Continue a sentence with a model from the hub.",
     "quern-generate -hf HuggingFaceTB/SmolLM2-135M-Instruct -p 'A quern is' -n 40"},
    {"Take the likeliest tokens up to the end of the line.",
     "quern-generate -m model.gguf --temp 0 --stop $'\\n' < prompt.txt"},
    {"Ask a question.", "quern-generate -m model.gguf --system 'Be brief.' -p 'Why mill?' -n 60"},
    {"Get an answer that a script can test.",
     "quern-generate -m model.gguf --chat -p 'Is ice cold?' \\\n"
     "    --grammar 'root ::= \"Yes\" | \"No\"'"},
    {"Get a list in JSON.", "quern-generate -m model.gguf -p 'Three primes: ' \\\n"
                            "    -j '{\"items\": {\"type\": \"integer\"}, \"maxItems\": 3}'"},
    {"Read a long text once, and then ask about it.",
     "quern-generate -m model.gguf -f prompt.txt -n 0 --prompt-cache text.cache\n"
     "{ cat prompt.txt; echo 'In short:'; } |\n"
     "    quern-generate -m model.gguf -n 40 --prompt-cache text.cache --prompt-cache-ro"},
    {"Save the logits of three tokens.",
     "quern-generate -m model.gguf --prompt-ids 1,2,3 -n 0 --logits logits.npy"},
    {0},
};

static const Option options[] = {
    {.heading = "Many prompts", .group = prompts_options},
    {.heading = "Options", .group = generation_options},
    {0},
};

static const Tool tool = {
    .name = "generate",
    .summary = "continue a prompt",
    .usage = "(-m PATH | -hf REPO) [-p TEXT] [-f FILE] [options]\n"
             "(-m PATH | -hf REPO) --prompts FILE [-np N] [options]",
    .description = "Writes a model's continuation of a prompt as it is generated, and nothing "
                   "else. Without -p, -f or --prompt-ids the prompt is read from standard input. "
                   "The sampling defaults are llama.cpp's.",
    .sections = sections,
    .examples = examples,
    .options = options,
    .run = run,
};

int main(int argc, char **argv) {
    return tool_main(&tool, argc, argv);
}
