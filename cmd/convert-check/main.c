/* quern-convert-check: whether a GGUF file is faithful to its checkpoint, and where it is not. */
#include <float.h>
#include <stdlib.h>
#include <string.h>

#include "common/card.h"
#include "common/corpus.h"
#include "common/flags.h"
#include "graph/devices.h"
#include "print.h"

static CheckParams params;
static StringList references;
static const char *hub_spec, *prompt, *prompt_file, *prompt_ids, *metadata;
static float max_nmse = -1;

static const Option options[] = {
    {.names = "--reference",
     .value = "FILE",
     OPT_LIST(&references),
     .complete = COMPLETE_FILE,
     .help = "compare with PyTorch's logits or hidden states: .npz, .npy or raw; may be repeated"},
    {.names = "--max-nmse",
     .value = "X",
     OPT_FLOAT(&max_nmse, 0, FLT_MAX),
     .help = "the limit for the logits (default: from what a fresh rounding loses)"},
    {.names = "--calibrated",
     OPT_SET(&params.calibrated),
     .help = "the file was rounded with error feedback, by a tool that left no key to say so"},
    {.names = "--base",
     .value = "PATH",
     OPT_STRING(&params.base),
     .complete = COMPLETE_GGUF,
     .help = "DIR is a PEFT adapter of this model; compare its keys and tensors"},
    {.names = "--vocab-only", OPT_SET(&params.vocab_only), .help = "compare only the tokenizers"},
    {.names = "--metadata",
     .value = "FILE",
     OPT_STRING(&metadata),
     .complete = COMPLETE_FILE,
     .help = "what quern-convert was given, if that changed the sampling defaults"},
    {.names = "-hf -hfr --hf-repo",
     .value = "REPO",
     OPT_STRING(&hub_spec),
     .help = "in the place of DIR, fetch the checkpoint from the Hugging Face hub"},
    {.names = "-m --model",
     .value = "FILE",
     OPT_STRING(&params.file),
     .complete = COMPLETE_GGUF,
     .help = "another way to give MODEL.gguf"},

    {.heading = "Prompt"},
    {.names = "-c --ctx-size",
     .value = "N",
     OPT_INT(&params.length, 1, MAX_CHECK_PROMPT),
     .help = "tokens of the built-in prompt (default: 512, or enough to cross every window)"},
    {.names = "-p --prompt", .value = "TEXT", OPT_STRING(&prompt), .help = "run this text instead"},
    {.names = "-f --file",
     .value = "FILE",
     OPT_STRING(&prompt_file),
     .complete = COMPLETE_FILE,
     .help = "run this file's text, plain or gzipped"},
    {.names = "--prompt-ids",
     .value = "IDS",
     OPT_STRING(&prompt_ids),
     .help = "run these token ids, such as 1,2,3"},

    {.heading = "Engine", .group = cpu_options},
    {.group = device_options},
    {0},
};

static void show_progress(void *arg, Stage stage, double done, double total) {
    (void)arg;
    progress_show(stage_names[stage], done, total);
}

static QuernStatus check_and_print(CheckResult *result, QuernError *err) {
    static DeviceInfo device;
    params.model = engine_flags().model;
    /* The limits were set for the CPU's arithmetic, and few layers are loaded at a time. */
    if (!flag_device()) params.model.device = "cpu";
    TRY(settle_device(&params.model, &device, err));
    if (!params.model.gpu_layers) params.model.gpu_layers = INT32_MAX;

    Corpus corpus = {0};
    if (prompt_file) TRY(corpus_read(&corpus, prompt_file, err));
    params.text = prompt ? (Text){prompt, strlen(prompt)} : (Text){corpus.text, corpus.size};
    params.references = references.items;
    params.n_references = references.count;
    params.max_nmse = max_nmse;
    params.progress = show_progress;
    Gguf keys = {0};
    QuernStatus status = add_card_keys(
        &keys, NULL, &(CardParams){.skip_card = true, .metadata = metadata}, NULL, err);
    CheckParams with_keys = params;
    with_keys.keys = &keys;
    if (!status) status = qn_check(&with_keys, result, err);
    qn_gguf_close(&keys);
    free(corpus.text);
    if (status) return status;

    progress_clear();
    if (cli.json) return print_json_report(result, err);
    print_text_report(result);
    return QUERN_OK;
}

static int check(void) {
    static CheckResult result;
    QuernError err;
    Stage stage;
    int status = EXIT_OK;
    if (check_and_print(&result, &err))
        status = report_error(&err);
    else if (first_fault(&result, &stage))
        status = EXIT_CHECK;
    else if (first_doubt(&result, &stage))
        status = EXIT_FAILED;
    qn_check_free(&result);
    return status;
}

static int run(int n_operands, char **operands) {
    if (n_operands + !!hub_spec + !!params.file != 2)
        return report_usage("give one checkpoint (DIR or -hf REPO) and one file (MODEL.gguf)");
    if (!!params.length + !!prompt + !!prompt_file + !!prompt_ids > 1)
        return report_usage("-c, -p, -f and --prompt-ids: give only one of them");
    if (params.length && references.count)
        return report_usage("-c and --reference: a reference is for a prompt of its own");
    const bool runs_model =
        params.length || prompt || prompt_file || prompt_ids || references.count || max_nmse >= 0;
    if (!!params.base + params.vocab_only + runs_model > 1)
        return report_usage("--base and --vocab-only: each stands alone, and runs no prompt");
    if (!params.file) params.file = operands[n_operands - 1];

    QuernError err;
    int32_t *ids = NULL;
    char *fetched = NULL;
    int status = EXIT_OK;
    if (prompt_ids && parse_ids(prompt_ids, &ids, &params.n_tokens, &err))
        status = report_usage("--prompt-ids: %s", err.message);
    if (!status && hub_spec) status = fetch_model(&fetched, hub_spec, params.vocab_only);
    params.tokens = ids;
    params.checkpoint = hub_spec ? fetched : operands[0];
    if (!status) status = check();
    free(fetched);
    free(ids);
    return status;
}

static const Section sections[] = {
    {"Stages",
     "Every stage that can run does, and the last line gives the verdict. The exit status is 0 if "
     "the "
     "file is faithful and 3 if a stage fails. It is 1 if the check could not be made, or cannot "
     "tell a sound file from a damaged one, as with a type that quern cannot write. Notes are "
     "differences that are not held against the file.\n\n"
     "The limits are multiples of what a fresh rounding loses: the checkpoint, rounded to the "
     "file's types during the check. They are wider for a file whose keys say that it had an "
     "importance matrix or was calibrated.\n\n"
     "metadata: each setting against config.json, with defaults filled in on both sides, and the "
     "sampling defaults against generation_config.json.\n\n"
     "tokenizer: the tokens, merges, special ids, end tokens and chat templates, and the ids of "
     "texts in many languages, both as quern reads the file and as llama.cpp would.\n\n"
     "tensors: each one against its source, after the transforms that converting makes: as a "
     "whole, by its scale, block by block and value by value. Unless the file is calibrated, its "
     "values must also keep the order of the checkpoint's, as any rounding does.\n\n"
     "activations: the output of each layer, given the right input, so that a fault shows in its "
     "own layer.\n\n"
     "logits: the whole model at every position of a prompt that crosses its sliding windows. The "
     "verdict goes by KL divergence and by NMSE, the mean squared error over the variance of the "
     "right logits. Agreement on the likeliest 1 and 10 tokens is shown beside them. --max-nmse "
     "replaces this stage's limits, and raises the others of the last two stages that are lower. "
     "An "
     "encoder's vectors or scores stand for its logits."},
    {"References",
     "Without --reference, quern reads the checkpoint with its own converter and runs both sides "
     "on "
     "its own engine. That finds the faults of other converters and of quantizers, but it cannot "
     "reveal quern's own: a mistake in how quern converts or runs a model is on both sides "
     "alike.\n\n"
     "For that, give what PyTorch computes. scripts/dump-reference, in quern's sources, "
     "writes a suitable file. The file is then compared with the reference, and so is the "
     "checkpoint on quern's engine, whose limit does not depend on the file's types.\n\n"
     "An .npz file, compressed or not, holds the arrays tokens (or input_ids), logits and "
     "hidden_states. Logits are for the last positions, or all. Hidden states are as transformers "
     "gives them: each layer's input, then the last one's output after the final norm. An .npy "
     "file "
     "holds one of those arrays, known by its shape.\n\n"
     "Any other file is raw, as llama.cpp's conversion scripts write: float32 logits, or the final "
     "hidden states if it is named NAME-embeddings.bin. Where a reference NAME.bin or NAME.npy has "
     "no tokens, they come from -p, -f or --prompt-ids, or else from NAME-tokens.bin or "
     "NAME-tokens.npy beside it. Values that were computed in 16 bits are recognized, and get "
     "wider "
     "limits."},
    {"Output",
     "-q prints the verdict alone, and -v adds every tensor and layer. With --json there is one "
     "object. It has verdict, which is faithful, failed or unsure; ok, which is true for the "
     "first; "
     "first_failure and first_doubt, each with stage, name and detail, or null; method, which is "
     "plain, imatrix or calibrated; the logits' nmse, fresh_nmse, max_nmse, worst_nmse, "
     "worst_position, checkpoint_nmse, shift, kld_mean, fresh_kld, kld_limit, kld_max, same_top "
     "and top_10; and the lists stages, layers and tensors. A figure that is unknown or infinite "
     "is null."},
    {0},
};

static const Example examples[] = {
    {"Check anyone's file.", "quern-convert-check SmolLM2-135M smol-Q4_K_M.gguf"},
    {"Check it, and quern too, against what dump-reference saved.",
     "quern-convert-check SmolLM2-135M smol.gguf --reference smol.npz"},
    {"Use the output of llama.cpp's run-org-model.py.",
     "quern-convert-check SmolLM2-135M smol.gguf --reference data/pytorch-smol.bin"},
    {0},
};

static const Tool tool = {
    .name = "convert-check",
    .summary = "check that a GGUF file is faithful to its checkpoint",
    .usage = "[options] DIR MODEL.gguf\n[options] -hf REPO MODEL.gguf",
    .description = "Compares a GGUF file, whoever converted or quantized it, with its Hugging Face "
                   "checkpoint: metadata, tokenizer, tensors, activations and logits. It names the "
                   "first thing that is wrong. The models run a layer at a time, so they need not "
                   "fit in memory.",
    .sections = sections,
    .examples = examples,
    .options = options,
    .max_operands = 2,
    .operand_files = COMPLETE_GGUF,
    .run = run,
};

int main(int argc, char **argv) {
    return tool_main(&tool, argc, argv);
}
