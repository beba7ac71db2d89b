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

static const char *key, *edited, *manifest;
static bool all, force, whole_only, splits, merges, bare_first, deletes_shards, dry_run, vocab_only;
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
    {.heading = "Editing"},
    {.names = "-o --output",
     .value = "OUT",
     OPT_STRING(&edited),
     .complete = COMPLETE_GGUF,
     .help = "write the edited model here, and leave FILE as it is"},
    {.names = "--force",
     OPT_SET(&force),
     .help = "make an edit even if the model would no longer load"},
    {.heading = "Hashing"},
    {.names = "-c --check",
     .value = "MANIFEST",
     OPT_STRING(&manifest),
     .complete = COMPLETE_FILE,
     .help = "compare with what hash printed earlier, and exit 3 if a file differs"},
    {.names = "--no-layer", OPT_SET(&whole_only), .help = "leave out each tensor's own hash"},
    {.names = "--sha256", OPT_ACCEPTED, .help = "the hash is always SHA-256"},
    {.heading = "Splitting and merging"},
    {.names = "--split", OPT_SET(&splits), .help = "in the place of the command split"},
    {.names = "--merge", OPT_SET(&merges), .help = "in the place of the command merge"},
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
    {.names = "--delete-splits",
     OPT_SET(&deletes_shards),
     .help = "delete the shards once the merged file is safely on the disk"},
    {.names = "--dry-run",
     OPT_SET(&dry_run),
     .help = "only check that the files could be written; for set and remove too"},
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

static int run_edit(const char *const *words, bool removes) {
    const EditParams params = {edited, removes, force, dry_run};
    return edit_file(words[0], words + 1, &params);
}

static int run_set(const char *const *words) {
    return run_edit(words, false);
}

static int run_remove(const char *const *words) {
    return run_edit(words, true);
}

static int run_hash(const char *const *words) {
    return manifest ? check_hashes(words, manifest) : hash_files(words, !whole_only);
}

static int run_split(const char *const *words) {
    const size_t default_tensors = max_bytes ? SIZE_MAX : DEFAULT_SHARD_TENSORS;
    const SplitLimits limits = {
        .tensors = max_tensors ? (size_t)max_tensors : default_tensors,
        .bytes = max_bytes ? max_bytes : SIZE_MAX,
        .bare_first = bare_first,
    };
    return rewrite_file(words[0], words[1], (RewriteParams){.limits = &limits, .dry_run = dry_run});
}

static int run_merge(const char *const *words) {
    return rewrite_file(words[0], words[1],
                        (RewriteParams){.dry_run = dry_run, .deletes_shards = deletes_shards});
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

static int check_split(const char *const *words) {
    const char *prefix = words[0];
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

static int check_model_output(const char *output) {
    QuernError err;
    if (cli.json && qn_is_stdout(output))
        return report_usage("--json: standard output already takes the model");
    return check_output(output, &err) ? report_error(&err) : EXIT_OK;
}

static int check_merge(const char *const *words) {
    if (deletes_shards && names_stream(words[0]))
        return report_usage("--delete-splits: OUT must be a file, or the model could be lost");
    return check_model_output(words[0]);
}

static int check_edit(const char *const *words, bool removes) {
    if (option_given("--hf-repo") && !edited)
        return report_usage("-hf: give -o OUT, since the hub's cache must not change");
    const int status = check_edits(words, removes);
    return status || !edited ? status : check_model_output(edited);
}

static int check_set(const char *const *words) {
    return check_edit(words, false);
}

static int check_remove(const char *const *words) {
    return check_edit(words, true);
}

typedef struct Command {
    const char *name, *operands;
    int min_operands, max_operands;
    const char *flags;
    int (*run)(const char *const *words); /* the operands, ending with NULL */
    int (*check)(
        const char *const *words); /* those after the first, before any download; or NULL */
} Command;

#define MODEL_FLAGS "--model --hf-repo "
#define EDIT_FLAGS MODEL_FLAGS "--output --force --dry-run"

/* In the order of command_names. */
static const Command commands[] = {
    {"show", "FILE", 1, 1, MODEL_FLAGS "--key --all", run_show, NULL},
    {"verify", "FILE...", 1, ANY_NUMBER, MODEL_FLAGS, run_verify, NULL},
    {"set", "FILE KEY=VALUE...", 2, ANY_NUMBER, EDIT_FLAGS, run_set, check_set},
    {"remove", "FILE KEY...", 2, ANY_NUMBER, EDIT_FLAGS, run_remove, check_remove},
    {"hash", "FILE...", 1, ANY_NUMBER, MODEL_FLAGS "--check --no-layer --sha256", run_hash, NULL},
    {"split", "IN OUT", 2, 2,
     MODEL_FLAGS "--split --split-max-tensors --split-max-size --no-tensor-first-split --dry-run",
     run_split, check_split},
    {"merge", "IN OUT", 2, 2, MODEL_FLAGS "--merge --delete-splits --dry-run", run_merge,
     check_merge},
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

static const char *const command_names[] = {"show",  "verify", "set",   "remove", "hash",
                                            "split", "merge",  "fetch", NULL};

static bool is_gguf_name(const char *word) {
    return text_ends(text_of(word), TEXT(".gguf"));
}

/* llama-gguf-split takes its command as a flag, and splits if it has none. */
static const char *implied_command(int n_operands, char **operands) {
    if (splits || merges) return splits ? "split" : "merge";
    if (n_operands != 2 || is_one_of(operands[0], command_names)) return NULL;
    return is_gguf_name(operands[0]) || max_tensors || max_bytes || bare_first ? "split" : NULL;
}

static int run_command(const Command *command, int n_operands, char **operands) {
    /* A model that a flag names is the first operand. */
    const bool by_flag = option_given("--model") || option_given("--hf-repo");
    int status = check_usage(command, n_operands + by_flag);
    if (status) return status;
    const char **words = calloc(n_operands + 2, sizeof(*words));
    if (!words) return report_failure("out of memory");
    memcpy(words + by_flag, operands, n_operands * sizeof(*words));
    if (command->check) status = command->check(words + 1);
    if (!status && by_flag) status = find_model_as(&words[0], (HubParams){.kind = HUB_GGUF});
    if (!status) status = command->run(words);
    free(words);
    return status;
}

static int run(int n_operands, char **operands) {
    const char *implied = implied_command(n_operands, operands);
    QuernError err;
    int32_t index;
    if (parse_choice(implied ? implied : operands[0], command_names, &index, &err))
        return report_usage("command: %s", err.message);
    const int n_taken = implied ? 0 : 1;
    return run_command(&commands[index], n_operands - n_taken, operands + n_taken);
}

static Tool tool = {
    .name = "gguf",
    .summary = "show, verify, edit, hash, split and merge GGUF files",
    .usage = "show [options] FILE\n"
             "verify [options] FILE...\n"
             "set [options] FILE KEY=VALUE... [-o OUT]\n"
             "remove [options] FILE KEY... [-o OUT]\n"
             "hash [options] FILE...\n"
             "split [options] IN OUT\n"
             "merge [options] IN OUT\n"
             "fetch [options] REPO[:TYPE]",
    .description =
        "show lists a file's keys and tensors. verify checks its structure and that every weight "
        "is finite, and exits 3 if it is damaged. set and remove edit its keys. hash prints the "
        "SHA-256 of each tensor and of all together. split writes OUT-00001-of-0000N.gguf and the "
        "rest, and merge writes them as one file; both print the names that they wrote. fetch "
        "downloads a model as -hf does, and prints its path.\n\n"
        "A VALUE is text, a JSON array, or @FILE for a file's contents. A key keeps its type, "
        "unless one comes first, as in u16:7 or str[]:@tags.json.\n\n"
        "Any shard of a split model stands for the whole of it. -m or -hf may take the place of "
        "FILE or IN. The command lines of llama-gguf-split work too.",
    .sections =
        (const Section[]){
            {"Editing",
             "The types are u8, i8, u16, i16, u32, i32, u64, i64, f32, f64, bool and str, with [] "
             "for an array; int and float leave the size open. A new key with no type gets the one "
             "that llama.cpp reads it in, or else the one that its value looks like. A value that "
             "its type cannot hold is a usage error. @- is standard input, and @@ a plain @. A "
             "string from a file is taken byte for byte, but for a byte-order mark.\n\n"
             "The file is written again and replaced in one step, so the disk needs room for a "
             "copy. Of a split model that is only the first shard. An edit after which the model, "
             "its vocabulary or its chat template would not load is refused, unless --force is "
             "given."},
            {"Output",
             "Control characters from a file are printed as C escapes. The one exception is a "
             "single string asked for with --key, which goes to a file or a pipe byte for byte.\n\n"
             "With --json, show prints one object with files, size, n_params, keys and tensors. "
             "Each key has its type and its whole value; a number that JSON cannot hold is a "
             "string. Each tensor has name, type, dims (the contiguous one first), size, shard "
             "(from 0) and offset (from the start of that file).\n\n"
             "verify and hash --check print a line for each file, with file, ok and error (or "
             "null); hash has file, sha256 and tensors, each with name and sha256. set, remove, "
             "split and merge print files, each with path and n_tensors. fetch prints path."},
            {0},
        },
    .examples =
        (const Example[]){
            {"Save a model's chat template.",
             "quern-gguf show model.gguf --key tokenizer.chat_template > chat.jinja"},
            {"Give it a name, tags and another template.",
             "quern-gguf set model.gguf general.name='My model' 'general.tags=[\"chat\"]' "
             "tokenizer.chat_template=@chat.jinja"},
            {"Make a copy without a key.",
             "quern-gguf remove model.gguf general.tags -o plain.gguf"},
            {"Record its tensors' hashes.", "quern-gguf hash model.gguf > model.manifest"},
            {"Check them later.", "quern-gguf hash model.gguf --check model.manifest"},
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
    .commands = command_names,
    .run = run,
};

int main(int argc, char **argv) {
    /* The parser insists on a command, which these lines may lack. run() checks it instead. */
    for (int i = 1; i < argc; i++)
        if (is_gguf_name(argv[i]) || strstr(argv[i], "-split") || !strcmp(argv[i], "--merge"))
            tool.commands = NULL;
    return tool_main(&tool, argc, argv);
}
