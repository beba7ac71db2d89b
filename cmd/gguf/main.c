/* quern-gguf: its options, and the table of its commands. */
#include <stdlib.h>
#include <string.h>

#include "base/output.h"
#include "cli/json_out.h"
#include "commands.h"
#include "common/fetch.h"
#include "common/flags.h"
#include "common/outputs.h"

enum { DEFAULT_SHARD_TENSORS = 128 };

static const char *key;
static bool all, bare_first, dry_run, vocab_only;
static int32_t max_tensors;
static size_t max_bytes;

static const Option options[] = {
    {.group = model_options},
    {.heading = "Showing"},
    {.names = "-k --key",
     .value = "NAME",
     OPT_STRING(&key),
     .help = "print only this key's value; an array has one element to a line"},
    {.names = "-a --all", OPT_SET(&all), .help = "list long strings and arrays in full"},
    {.heading = "Splitting and merging"},
    {.names = "--split-max-tensors",
     .value = "N",
     OPT_INT(&max_tensors, 1, INT32_MAX),
     .help = "the most tensors in a shard (default: 128, unless a size is given)"},
    {.names = "--split-max-size",
     .value = "SIZE",
     OPT_CALL(parse_size, &max_bytes),
     .help = "the most bytes in a shard, such as 500M (powers of 1000) or 2GiB"},
    {.names = "--no-tensor-first-split",
     OPT_SET(&bare_first),
     .help = "put only the keys in the first shard"},
    {.names = "--dry-run",
     OPT_SET(&dry_run),
     .help = "name the files, and check that they could be written"},
    {.heading = "Fetching"},
    {.names = "--vocab-only", OPT_SET(&vocab_only), .help = "fetch only what tokenizing needs"},
    {0},
};

static int run_show(const char *const *words) {
    return key ? show_key(words[0], key) : show_file(words[0], all);
}

static int run_verify(const char *const *words) {
    int status = EXIT_OK;
    for (; *words; words++) {
        const int own = verify_file(*words);
        if (own && status != EXIT_FAILED) status = own;
    }
    return status;
}

static int run_split(const char *const *words) {
    const size_t default_tensors = max_bytes ? SIZE_MAX : DEFAULT_SHARD_TENSORS;
    const SplitLimits limits = {
        .tensors = max_tensors ? (size_t)max_tensors : default_tensors,
        .bytes = max_bytes ? max_bytes : SIZE_MAX,
        .bare_first = bare_first,
    };
    return rewrite_file(words[0], words[1], &limits, dry_run);
}

static int run_merge(const char *const *words) {
    return rewrite_file(words[0], words[1], NULL, dry_run);
}

static int run_fetch(const char *const *words) {
    char *path;
    QuernError err;
    int status = fetch_model_as(&path, words[0], (HubParams){.vocab_only = vocab_only});
    if (status) return status;
    if (!cli.json)
        print_path(path);
    else if (print_json(json_pack("{s:o}", "path", json_text(path)), &err))
        status = report_error(&err);
    free(path);
    return status;
}

static int check_split(const char *prefix) {

    if (qn_is_stdout(prefix)) return report_usage("split: shards cannot go to standard output");
    if (!qn_path_stays_inside(file_name_of(prefix)))
        return report_usage("split: OUT is the start of the shards' names, as in parts/model, and "
                            "'%s' has none",
                            prefix);
    char first[PATH_MAX];
    QuernError err;
    if (qn_gguf_shard_path(first, prefix, 0, 1, &err)) return report_error(&err);
    return check_output(first, &err) ? report_error(&err) : EXIT_OK;
}

static int check_merge(const char *output) {
    QuernError err;
    if (cli.json && qn_is_stdout(output))
        return report_usage("--json: standard output already takes the model");
    return check_output(output, &err) ? report_error(&err) : EXIT_OK;
}

typedef struct Command {
    const char *name, *operands;
    int min_operands, max_operands;
    const char *flags;
    int (*run)(const char *const *words); /* the operands, ending with NULL */
    int (*check)(const char *output);     /* comes before any download; may be NULL */
} Command;

#define MODEL_FLAGS "--model --hf-repo "

static const Command commands[] = {
    {"show", "FILE", 1, 1, MODEL_FLAGS "--key --all", run_show, NULL},
    {"verify", "FILE...", 1, ANY_NUMBER, MODEL_FLAGS, run_verify, NULL},
    {"split", "IN OUT", 2, 2,
     MODEL_FLAGS "--split-max-tensors --split-max-size --no-tensor-first-split --dry-run",
     run_split, check_split},
    {"merge", "IN OUT", 2, 2, MODEL_FLAGS "--dry-run", run_merge, check_merge},
    {"fetch", "REPO[:TYPE]", 1, 1, "--vocab-only", run_fetch, NULL},
};

static int check_usage(const Command *command, int n_operands) {
    for (const Command *other = commands; other < commands + COUNT(commands); other++) {
        char flag[32];
        int length;
        for (const char *at = other->flags; sscanf(at, "%31s%n", flag, &length) == 1; at += length)
            if (option_given(flag) && !strstr(command->flags, flag))
                return report_usage("%s: does not apply to %s", flag, command->name);
    }
    if (n_operands < command->min_operands || n_operands > command->max_operands)
        return report_usage("%s: takes %s, but %d operand%s given", command->name,
                            command->operands, n_operands, n_operands == 1 ? " was" : "s were");
    return EXIT_OK;
}

static int run(int n_operands, char **operands) {
    const Command *command = commands;
    while (strcmp(command->name, operands[0]) != 0) command++;
    const bool by_flag = option_given("--model") || option_given("--hf-repo");
    int status = check_usage(command, n_operands - 1 + by_flag);
    if (!status && command->check) status = command->check(operands[n_operands - 1]);
    if (status) return status;

    /* A model that a flag names takes the command's place, as the first operand. */
    const char **words = calloc(n_operands + 1, sizeof(*words));
    if (!words) return report_failure("out of memory");
    memcpy(words, operands, n_operands * sizeof(*words));
    if (by_flag) status = find_model_as(&words[0], (HubParams){.kind = HUB_GGUF});
    if (!status) status = command->run(by_flag ? words : words + 1);
    free(words);
    return status;
}

static const Tool tool = {
    .name = "gguf",
    .summary = "show, verify, split and merge GGUF files",
    .usage = "show [options] FILE\n"
             "verify [options] FILE...\n"
             "split [options] IN OUT\n"
             "merge [options] IN OUT\n"
             "fetch [options] REPO[:TYPE]",
    .description =
        "show lists a file's keys and tensors. verify checks its structure and that every weight "
        "is finite, and exits 3 if it is damaged. split writes OUT-00001-of-0000N.gguf and the "
        "rest, and merge writes them as one file; both print the names that they wrote. fetch "
        "downloads a model as -hf does, and prints its path.\n\n"
        "Any shard of a split model stands for the whole of it. -m or -hf may take the place of "
        "FILE or IN.",
    .sections =
        (const Section[]){
            {"Output",
             "Control characters from a file are printed as C escapes. The one exception is a "
             "single string asked for with --key, which goes to a file or a pipe byte for byte.\n\n"
             "With --json, show prints one object with files, size, n_params, keys and tensors. "
             "Each key has its type and its whole value; a number that JSON cannot hold is a "
             "string. Each tensor has name, type, dims (the contiguous one first), size, shard "
             "(from 0) and offset (from the start of that file).\n\n"
             "verify prints a line for each file, with file, ok and error (or null). split and "
             "merge print files, each with path and n_tensors. fetch prints path."},
            {0},
        },
    .examples =
        (const Example[]){
            {"Save a model's chat template.",
             "quern-gguf show model.gguf --key tokenizer.chat_template > chat.jinja"},
            {"Check some downloads.", "quern-gguf verify *.gguf"},
            {"Cut a model into files of at most 2 GB.",
             "quern-gguf split model.gguf parts/model --split-max-size 2G"},
            {"Join them again.", "quern-gguf merge parts/model-00001-of-00003.gguf model.gguf"},
            {0},
        },
    .options = options,
    .min_operands = 1,
    .max_operands = ANY_NUMBER,
    .operand_files = COMPLETE_GGUF,
    .commands = CHOICES("show", "verify", "split", "merge", "fetch"),
    .run = run,
};

int main(int argc, char **argv) {
    return tool_main(&tool, argc, argv);
}
