#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/output.h"
#include "common/flags.h"
#include "tokenize/job.h"

static TokenizeJob job;
static StringList files;
static bool from_stdin, ids, count, color, decode, chat, no_bos, parse_special = true;
static int32_t binary = -1, chunk, overlap;
static const char *template_file;

enum { MAX_CHUNK = 1 << 22, MAX_TEMPLATE_BYTES = 64 << 20 };

static const Option options[] = {
    {.group = model_options},
    {.group = key_override_options},
    {.group = thread_options},
    {.heading = "Input"},
    {.names = "-p --prompt", .value = "TEXT", OPT_STRING(&job.prompt), .help = "the text itself"},
    {.names = "-f --file -bf --binary-file",
     .value = "FILE",
     OPT_LIST(&files),
     .complete = COMPLETE_FILE,
     .help = "read a file, as an operand does"},
    {.names = "--stdin",
     OPT_SET(&from_stdin),
     .help = "read standard input, as with no other input"},
    {.names = "--lines",
     OPT_SET(&job.lines),
     .help = "make a record of each line, less its line feed"},
    {.names = "-e --escape",
     OPT_SET(&job.escape),
     .help = "read \\n, \\r, \\t, \\', \\\", \\\\ and \\xHH as escapes"},
    {.names = "--no-escape", OPT_CLEAR(&job.escape), .help = "backslashes are text (the default)"},
    {.names = "--decode", OPT_SET(&decode), .help = "read ids and write text"},
    {.names = "--chat",
     OPT_SET(&chat),
     .help = "put each record through the model's chat template: messages in JSON, or else a "
             "user's message"},
    {.names = "--chat-template-file",
     .value = "FILE",
     OPT_STRING(&template_file),
     .complete = COMPLETE_FILE,
     .help = "a template to use in the place of the model's; implies --chat"},
    {.heading = "Special tokens"},
    {.names = "--no-bos",
     OPT_SET(&no_bos),
     .help = "add none of the tokens that the model expects around text"},
    {.names = "--append-eos",
     OPT_SET(&job.append_eos),
     .help = "end every record with the end-of-text token"},
    {.names = "--no-parse-special",
     OPT_CLEAR(&parse_special),
     .help = "read the spellings of control tokens as plain text"},
    {.names = "--parse-special",
     OPT_SET(&parse_special),
     .help = "read them as those tokens (the default)"},
    {.heading = "Output"},
    {.names = "--ids", OPT_SET(&ids), .help = "print each record as [1, 2, 3]"},
    {.names = "--count", OPT_SET(&count), .help = "print only how many tokens each record has"},
    {.names = "--binary",
     .value = "TYPE",
     OPT_INDEX(&binary, CHOICES("u16", "u32")),
     .help = "write little-endian ids"},
    {.names = "--color", OPT_SET(&color), .help = "show the text with a shade for each token"},
    {.names = "--offsets",
     OPT_SET(&job.offsets),
     .help = "add each token's range of bytes in its record"},
    {.names = "--chunk",
     .value = "N",
     OPT_INT(&chunk, 1, MAX_CHUNK),
     .help = "cut the text into chunks of at most N tokens, and print a JSON line for each"},
    {.names = "--overlap",
     .value = "M",
     OPT_INT(&overlap, 0, MAX_CHUNK),
     .help = "start each chunk with up to M tokens of the one before"},
    {.names = "--show-count",
     OPT_SET(&job.show_count),
     .help = "end with the total number of tokens"},
    {0},
};

/* Each of the first list makes no sense beside any of the second. */
static const struct {
    const char *flags[3], *others[11];
} conflicts[] = {
    {{"--ids", "--binary"}, {"--count", "--color", "--json", "--offsets"}},
    {{"--binary"}, {"--ids", "--show-count"}},
    {{"--count"}, {"--color", "--offsets", "--show-count"}},
    {{"--color"}, {"--json", "--offsets"}},
    {{"--decode"},
     {"--count", "--color", "--offsets", "--show-count", "--escape", "--ids", "--json",
      "--no-parse-special"}},
    {{"--chunk"},
     {"--ids", "--binary", "--count", "--color", "--offsets", "--show-count", "--decode", "--lines",
      "--append-eos"}},
    {{"--chat", "--chat-template-file"},
     {"--chunk", "--decode", "--offsets", "--no-bos", "--append-eos", "--parse-special",
      "--no-parse-special"}},
    {{"--prompt"}, {"--file", "--stdin"}},
};

static int check_conflicts(void) {
    for (size_t i = 0; i < COUNT(conflicts); i++)
        for (const char *const *flag = conflicts[i].flags; *flag; flag++)
            for (const char *const *other = conflicts[i].others; *other; other++)
                if (option_given(*flag) && option_given(*other))
                    return report_usage("%s and %s: give only one of them", *flag, *other);
    if (option_given("--overlap") && !chunk) return report_usage("--overlap: needs --chunk");
    if (chunk && overlap >= chunk)
        return report_usage("--overlap %d: must be less than --chunk %d", overlap, chunk);
    return EXIT_OK;
}

static Layout choose_layout(void) {
    if (chunk) return LAYOUT_CHUNKS;
    if (count) return LAYOUT_COUNT;
    if (binary >= 0) return LAYOUT_BINARY;
    if (color) return LAYOUT_COLOR;
    if (cli.json) return LAYOUT_JSON;
    return ids || (job.lines && !job.offsets) ? LAYOUT_IDS : LAYOUT_PIECES;
}

/* Sizes the input, and refuses one that the output would be appended to for ever. */
static int survey_inputs(void) {
    struct stat out = {0}, in;
    fstat(STDOUT_FILENO, &out);
    bool known = true;
    job.total_size = job.prompt ? strlen(job.prompt) + 1 : 0;
    for (size_t i = 0; i < job.n_files; i++) {
        const char *path = job.files[i];
        if (!strcmp(path, "-") && isatty(STDIN_FILENO)) report_note("type the input, then Ctrl-D");
        if (strcmp(path, "-") ? stat(path, &in) : fstat(STDIN_FILENO, &in)) continue;
        if (S_ISREG(in.st_mode) && in.st_dev == out.st_dev && in.st_ino == out.st_ino)
            return report_failure("%s: is also the output", path);
        known &= S_ISREG(in.st_mode) || S_ISDIR(in.st_mode);
        job.total_size += in.st_size;
    }
    if (!known) job.total_size = 0;
    job.progress = !isatty(STDOUT_FILENO);
    return EXIT_OK;
}

static size_t n_added_tokens(void) {
    size_t n_before, n_after;
    qn_vocab_affix(job.vocab, false, &n_before);
    qn_vocab_affix(job.vocab, true, &n_after);
    return no_bos ? 0 : n_before + n_after;
}

static QuernStatus open_chat(Chat **result, QuernError *err) {
    char *source = NULL;
    size_t size = 0;
    if (template_file) {
        TextInput input;
        TRY(input_open(&input, template_file, err));
        const QuernStatus status =
            input_read_settings(&input, MAX_TEMPLATE_BYTES, &source, &size, err);
        input_close(&input);
        TRY(status);
    }
    const QuernStatus status = qn_chat_open(result, job.vocab, (Text){source, size}, err);
    if (status && template_file) qn_error_prefix(err, template_file);
    if (status && !template_file) qn_error_hint(err, "--chat-template-file gives it another");
    free(source);
    return status;
}

static int encode_chats(void) {
    Chat *template;
    QuernError err;
    if (open_chat(&template, &err)) return report_error(&err);
    job.chat = template;
    const int status = encode_inputs(&job);
    qn_chat_close(template);
    return status;
}

static int run_with_vocab(void) {
    const char *path;
    QuernVocab *vocab;
    QuernError err;
    int status = find_model(&path, true);
    if (!status) status = survey_inputs();
    if (status) return status;
    if (open_model_vocab(&vocab, path, &err)) return report_error(&err);
    job.vocab = vocab;
    if (job.id_size == 2 && qn_vocab_size(vocab) > 1 << 16)
        status = report_failure("--binary u16: cannot hold the ids of %d tokens; use u32",
                                qn_vocab_size(vocab));
    else if (job.append_eos && qn_vocab_eos(vocab) < 0)
        status = report_failure("--append-eos: %s names no end-of-text token", path);
    else if (chunk && (size_t)(chunk - overlap) <= n_added_tokens())
        status = report_failure("--chunk %d: leaves no room for new text beside %s%zu special "
                                "tokens, which --no-bos leaves out",
                                chunk, overlap ? "the overlap and " : "", n_added_tokens());
    else if (chat || template_file)
        status = encode_chats();
    else
        status = decode ? decode_inputs(&job) : encode_inputs(&job);
    quern_vocab_close(vocab);
    return status;
}

/* Encoding goes on past a file that it cannot open, as wc does. Decoding would stop there. */
static QuernStatus check_files(int n_operands, char **operands, QuernError *err) {
    for (size_t i = 0; i < files.count; i++) TRY(input_check(files.items[i], err));
    for (int i = 0; i < n_operands; i++) TRY(input_check(operands[i], err));
    return QUERN_OK;
}

static int run(int n_operands, char **operands) {
    if (check_conflicts()) return EXIT_USAGE;
    if (binary >= 0 && !decode && qn_garbles(STDOUT_FILENO))
        return report_usage("--binary: is not for a terminal; use > FILE or a pipe");
    if (job.prompt && n_operands) return report_usage("%s: a file cannot go with -p", operands[0]);
    QuernError err;
    if (decode && check_files(n_operands, operands, &err)) return report_error(&err);
    const char **paths = calloc(files.count + n_operands + 1, sizeof(*paths));
    if (!paths) return report_failure("out of memory");
    for (size_t i = 0; i < files.count; i++) paths[job.n_files++] = files.items[i];
    for (int i = 0; i < n_operands; i++) paths[job.n_files++] = operands[i];
    job.named = job.n_files;
    if (from_stdin || (!job.prompt && !job.n_files)) paths[job.n_files++] = "-";
    job.files = paths;

    job.layout = choose_layout();
    job.chunks = (PassageLimits){.max_tokens = chunk, .overlap = overlap};
    job.id_size = binary < 0 ? 0 : 2 << binary;
    job.threads = job.prompt ? 1 : thread_count();
    job.flags = (no_bos ? 0 : QUERN_ADD_SPECIAL) | (parse_special ? QUERN_PARSE_SPECIAL : 0) |
                (job.offsets ? ENCODE_RANGES : 0);
    const int status = run_with_vocab();
    free(paths);
    return status;
}

static const Section sections[] = {
    {"Records",
     "Each input is one record, or with --lines each of its lines is. Records are tokenized apart, "
     "and each gets the tokens that the model expects around text. The ids never depend on the "
     "number of threads or on how the text arrives."},
    {"Layouts",
     "By default each token has a line, with its id and its escaped text. With --offsets two more "
     "tab-separated fields give its first byte and the byte after its last. Where there are "
     "several "
     "records, an empty line ends each.\n\n"
     "--lines prints like --ids unless another layout is asked for. --json prints an object on one "
     "line for each record, with \"file\", \"tokens\" and \"count\"; with --offsets each token is "
     "an "
     "object with \"id\", \"start\" and \"end\". --count prints like wc. Under NO_COLOR, --color "
     "puts a bar after each token."},
    {"Chunks",
     "With --chunk N each line has \"text\", its range of bytes in the input as \"start\" and "
     "\"end\", \"n_tokens\", and \"file\" if that was named. The count is that of the text "
     "tokenized "
     "alone, with the tokens that the model expects around it unless --no-bos is given, and is at "
     "most N. A chunk ends at the best boundary in the second half of what would fit: a "
     "paragraph, a line, a sentence, a clause or a word. Without --overlap the chunks join to the "
     "input. Text that is not UTF-8 is an error, after the chunks before it."},
    {"Chat",
     "With --chat a record is a JSON list of messages, or an object with \"messages\" and perhaps "
     "\"tools\", \"chat_template_kwargs\" and \"add_generation_prompt\". Any other text is a "
     "user's message. The assistant's turn is opened unless the last message is the assistant's. "
     "With --lines, blank lines are skipped."},
    {"Decoding",
     "--decode reads pieces, lists, JSON and plain numbers, and tells them apart by itself; binary "
     "ids need --binary again. It leaves out the tokens that encoding adds, unless --no-bos is "
     "given, and writes other control tokens as they are spelled. Where there are several records, "
     "each ends with a line feed."},
    {0},
};

static const Example examples[] = {
    {"Count the tokens of some files.", "quern-tokenize -m model.gguf --count docs/*.md"},
    {"See where the tokens of a text begin.",
     "quern-tokenize -m tokenizer.json --color -p 'Hello, world'"},
    {"Prepare a corpus that has a document on each line.",
     "quern-tokenize -m model.gguf --lines --append-eos --binary u16 corpus.txt.gz > train.bin"},
    {"Cut a text into chunks for an encoder.",
     "quern-tokenize -m model.gguf --chunk 256 --overlap 32 notes.txt"},
    {"Turn ids back into text.", "quern-tokenize -m model.gguf --decode -p '[39, 72]'"},
    {0},
};

static const Tool tool = {
    .name = "tokenize",
    .summary = "turn text into token ids and back",
    .usage = "-m MODEL [options] [FILE...]\n-m MODEL [options] -p TEXT",
    .description =
        "Tokenizes files, which may be gzipped, or standard input. MODEL is a GGUF file, a "
        "checkpoint folder, a tokenizer.json or a tokenizer.model; only its vocabulary is "
        "read. Text is taken byte for byte, and may be larger than memory.",
    .sections = sections,
    .examples = examples,
    .options = options,
    .max_operands = ANY_NUMBER,
    .operand_files = COMPLETE_FILE,
    .run = run,
};

int main(int argc, char **argv) {
    return tool_main(&tool, argc, argv);
}
