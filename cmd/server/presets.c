/* llama-server's flags that stand for a model on the hub and a port, as editors' plugins use them.
 * They only give defaults, so any other flag wins. */
#include "common/drafting.h"
#include "server.h"

#define CODER(size) "ggml-org/Qwen2.5-Coder-" size "-Q8_0-GGUF:Q8_0"
#define CODER_30B "ggml-org/Qwen3-Coder-30B-A3B-Instruct-Q8_0-GGUF:Q8_0"
#define GPT_OSS(size) "ggml-org/gpt-oss-" size "-GGUF"
#define FOR_INFILL "--port", "8012"
#define FOR_GPT_OSS                                                                                \
    "--port", "8013", "--temp", "1", "--top-p", "1", "--top-k", "0", "--min-p", "0.01"

typedef struct Preset {
    const char *repo, *draft_repo;
    const char *settings[12]; /* flags and their values, in turn */
} Preset;

static const Preset *chosen;

static QuernStatus choose(void *preset, const char *value, QuernError *err) {
    (void)value;
    if (chosen && chosen != preset) return FAIL(err, QUERN_ERR_ARGUMENT, "give only one preset");
    chosen = preset;
    return QUERN_OK;
}

#define PRESET(flag, what, ...)                                                                    \
    { .names = (flag), OPT_CALL(choose, (&(Preset){__VA_ARGS__})), .help = (what) }

/* clang-format off */
const Option preset_options[] = {
    PRESET("--fim-qwen-1.5b-default", "serve Qwen2.5-Coder-1.5B from the hub, on port 8012",
           .repo = CODER("1.5B"), .settings = {FOR_INFILL}),
    PRESET("--fim-qwen-3b-default", "the same with its 3B model",
           .repo = CODER("3B"), .settings = {FOR_INFILL}),
    PRESET("--fim-qwen-7b-default", "with its 7B model",
           .repo = CODER("7B"), .settings = {FOR_INFILL}),
    PRESET("--fim-qwen-7b-spec", "with its 7B model, drafted by the 0.5B",
           .repo = CODER("7B"), .draft_repo = CODER("0.5B"), .settings = {FOR_INFILL}),
    PRESET("--fim-qwen-14b-spec", "with its 14B model, drafted by the 0.5B",
           .repo = CODER("14B"), .draft_repo = CODER("0.5B"), .settings = {FOR_INFILL}),
    PRESET("--fim-qwen-30b-default", "with Qwen3-Coder-30B-A3B-Instruct",
           .repo = CODER_30B, .settings = {FOR_INFILL}),
    PRESET("--gpt-oss-20b-default", "serve gpt-oss-20b on port 8013, at a temperature of 1",
           .repo = GPT_OSS("20b"), .settings = {FOR_GPT_OSS}),
    PRESET("--gpt-oss-120b-default", "the same with gpt-oss-120b",
           .repo = GPT_OSS("120b"), .settings = {FOR_GPT_OSS}),
    {0},
};
/* clang-format on */

static QuernStatus apply(const Preset *preset, QuernError *err) {
    if (!option_given("--model")) TRY(option_default("--hf-repo", preset->repo, err));
    if (!draft_flags.path && !draft_flags.repo) draft_flags.repo = preset->draft_repo;
    for (const char *const *setting = preset->settings; *setting; setting += 2)
        TRY(option_default(setting[0], setting[1], err));
    return QUERN_OK;
}

int apply_preset(void) {
    QuernError err;
    return chosen && apply(chosen, &err) ? report_usage("%s", err.message) : EXIT_OK;
}
