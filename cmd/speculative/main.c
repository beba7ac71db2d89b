/* quern-speculative: quern-generate's tokens, sooner. */
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "common/conversation.h"
#include "common/drafting.h"
#include "common/generation.h"
#include "model/head.h"
#include "run/model.h"

static struct {
    const char *corpus;
    bool lookup, verify;
} flags;

static struct {
    const char *path; /* of -md or -hfd */
    char *fetched;
    Source *source; /* the draft's, until its model takes it */
    QuernModel *model;
    DraftCorpus corpus;
    Speculator *speculator;
    bool color; /* show accepted drafts in colour */
    int64_t n_drafted, n_accept, n_rounds;
} spec;

static int check_usage(void) {
    if (check_draft_usage()) return EXIT_USAGE;
    if (chat_flags.color == SWITCH_ON && cli.json)
        return report_usage("--color: conflicts with --json");
    if (flags.corpus && strcmp(flags.corpus, "-") == 0 && generation_stdin_readers())
        return report_usage("--corpus -: the prompt comes from standard input too, or a file does");
    return EXIT_OK;
}

static QuernStatus open_draft(Generator *g, QuernError *err) {
    TRY(open_drafter(&g->source, spec.path, g->vocab, &spec.source, err));
    if (!option_given("--lookup") && !option_given("--no-lookup"))
        flags.lookup = draft_flags.kinds ? may_draft(DRAFT_LOOKUP) : !spec.source;
    const Source *other = spec.source ? spec.source : qn_source_head(g->source);
    return other ? generator_protect_model(g, other, err) : QUERN_OK;
}

static QuernStatus open_corpus(Generator *g, QuernError *err) {
    if (!g->vocab)
        return FAIL(err, QUERN_ERR_ARGUMENT, "--corpus: the model has no vocabulary to read it");
    TRY(draft_corpus_read(&spec.corpus, flags.corpus, err));
    TRY(draft_corpus_tokenize(&spec.corpus, g->vocab, err));
    return generator_protect(g, &spec.corpus.id, 1, err);
}

static QuernStatus load_draft(const Generator *g, QuernError *err) {
    Source *source = spec.source;
    spec.source = NULL;
    return load_draft_model(&spec.model, source, &g->engine.context, err);
}

static QuernStatus load(Generator *g, QuernError *err) {
    if (flags.corpus) TRY(open_corpus(g, err));
    g->engine.context.rollback = true;
    g->shift.keeps_output |= flags.verify;
    TRY(generator_load(g, err));
    if (spec.source) {
        TRY(load_draft(g, err));
        TRY(generator_leave_room(g, spec.model, err));
    }
    const SpeculatorParams params = {
        .lookup = flags.lookup,
        .corpus = spec.corpus.tokens,
        .n_corpus = spec.corpus.n_tokens,
        .model = spec.model,
        .head = qn_model_head(g->model) && draft_flags.most,
        .context = draft_context(g->engine.context),
        .vocab = g->vocab,
        .least = draft_flags.least,
        .most = MIN(draft_flags.most, MAX_DRAFT),
    };
    return qn_speculator_new(&spec.speculator, g->ctx, &params, err);
}

static QuernStatus read_prompt(Generator *g, QuernError *err) {
    TRY(generator_read_prompt(g, err));
    spec.n_drafted = spec.n_accept = spec.n_rounds = 0;
    if (g->interrupted) return QUERN_OK;
    if (g->gen.max_length - g->gen.n_prompt < 2) return QUERN_OK; /* there will be no round */
    const Turn turn = qn_generation_turn(&g->gen, 0);
    const double start = qn_seconds();
    TRY(qn_speculator_start(spec.speculator, &turn, err));
    g->prompt_seconds += qn_seconds() - start;
    return QUERN_OK;
}

static QuernStatus shift(Generator *g, QuernError *err) {
    TRY(generator_shift(g, err));
    const Turn turn = qn_generation_turn(&g->gen, 0);
    return qn_speculator_start(spec.speculator, &turn, err);
}

static QuernStatus decode(Generator *g, QuernError *err) {
    Generation *gen = &g->gen;
    if (!gen->finish) TRY(generator_emit(g, quern_logits(g->ctx, -1), err));
    while (!gen->finish) {
        if (qn_generation_is_full(gen)) TRY(shift(g, err));
        Turn turn = qn_generation_turn(gen, 0);
        TRY(qn_speculate(spec.speculator, &turn, 1, err));
        spec.n_rounds++;
        spec.n_drafted += turn.n_drafted;
        for (int i = 0; i <= turn.n_accept && !gen->finish; i++) {
            const float *logits = quern_logits(g->ctx, turn.first_row + i);
            const bool was_drafted = i < turn.n_accept;
            const bool marked = was_drafted && spec.color;
            TRY(qn_generation_take(gen, logits, marked, err));
            TRY(generator_show(g, marked, err));
            spec.n_accept += was_drafted;
        }
    }
    return QUERN_OK;
}

typedef struct Verdict {
    int32_t n_same; /* of the new tokens, from the first */
    int32_t plain;  /* the one that plain decoding has after those */
    double plain_ts, speedup;
} Verdict;

/* Decodes as quern-generate does. The same tokens end the same way. */
static QuernStatus decode_plainly(Generator *g, const Generation *drafted, Verdict *v,
                                  QuernError *err) {
    TRY(generator_restart(g, err));
    TRY(generator_read_up_to(g, g->prompt.length, err));
    const int32_t *expected = qn_generation_predicted(drafted);
    const double start = qn_seconds();
    for (v->n_same = 0; v->n_same < drafted->n_predicted; v->n_same++) {
        if (v->n_same) TRY(generator_step(g, err));
        const float *logits = quern_logits(g->ctx, -1);
        TRY(qn_generation_sample(&g->gen, logits, err));
        TRY(qn_generation_take(&g->gen, logits, false, err));
        v->plain = qn_generation_last(&g->gen);
        if (v->plain != expected[v->n_same]) return QUERN_OK;
        progress_show("verifying", v->n_same, drafted->n_predicted);
    }
    v->plain_ts = generator_rate(g, qn_seconds() - start);
    if (v->plain_ts > 0) v->speedup = generator_rate(g, g->generation_seconds) / v->plain_ts;
    return QUERN_OK;
}

/* The second run has a context and a generation of its own. */
static QuernStatus verify(Generator *g, Verdict *v, QuernError *err) {
    qn_speculator_free(spec.speculator);
    spec.speculator = NULL;
    generator_unload_tower(g);
    quern_context_free(g->ctx);
    g->engine.context.rollback = false;
    TRY(quern_context_new(&g->ctx, g->model, &g->engine.context, err));
    const Generation drafted = g->gen;
    g->gen = (Generation){0};
    const QuernStatus status = decode_plainly(g, &drafted, v, err);
    qn_generation_free(&g->gen);
    g->gen = drafted;
    return status;
}

static QuernStatus add_fields(Generator *g, const Verdict *v, QuernError *err) {
    json_decref(g->extra);
    g->extra = json_pack("{sI sI sI}", "n_drafted", (json_int_t)spec.n_drafted, "n_accept",
                         (json_int_t)spec.n_accept, "n_rounds", (json_int_t)spec.n_rounds);
    if (!g->extra) return FAIL_MEMORY(err);
    if (!flags.verify) return QUERN_OK;
    json_t *more = json_pack("{sb sf sf}", "verified", v->n_same == g->gen.n_predicted, "plain_ts",
                             v->plain_ts, "speedup", v->speedup);
    return json_object_update_new(g->extra, more) ? FAIL_MEMORY(err) : QUERN_OK;
}

static int report_verdict(const Generator *g, const Verdict *v, int status) {
    if (v->n_same < g->gen.n_predicted) {
        report_failure("--verify: new token %d is %d, but plain decoding gives %d", v->n_same + 1,
                       qn_generation_predicted(&g->gen)[v->n_same], v->plain);
        return EXIT_CHECK;
    }
    /* This was asked for, so it is said in a pipe too. */
    if (!cli.json && cli.verbosity >= 0)
        report_asked("the same %d tokens as plain decoding; speed-up %.2f (%.1f t/s against %.1f)",
                     g->gen.n_predicted, v->speedup, generator_rate(g, g->generation_seconds),
                     v->plain_ts);
    return status;
}

static int take_turn(Generator *g) {
    QuernError err;
    Verdict verdict = {0};
    if (read_prompt(g, &err) || generator_decode(g, decode, &err)) return report_error(&err);
    if (!flush_output()) return EXIT_FAILED;
    if ((flags.verify && verify(g, &verdict, &err)) || add_fields(g, &verdict, &err))
        return report_error(&err);
    progress_clear();
    const int status = generator_finish(g);
    report_note("%lld drafted, %lld accepted, in %lld rounds", (long long)spec.n_drafted,
                (long long)spec.n_accept, (long long)spec.n_rounds);
    return flags.verify ? report_verdict(g, &verdict, status) : status;
}

static int speculate(Generator *g) {
    if (flags.verify && g->converses)
        return report_usage("--verify: needs a prompt, not a conversation");
    QuernError err;
    const int status = find_draft(&spec.path, &spec.fetched);
    if (status) return status;
    if (open_draft(g, &err)) return report_error(&err);
    const bool has_drafter =
        flags.lookup || flags.corpus || spec.source || qn_source_head(g->source);
    if (option_given("--no-lookup") && !has_drafter)
        return report_usage("--no-lookup: leaves no drafter; add -md or --corpus");
    const char *no_color = getenv("NO_COLOR");
    spec.color = chat_flags.color == SWITCH_ON && !(no_color && *no_color);
    if (option_given("--color") && chat_flags.color == SWITCH_AUTO) spec.color = use_color(stdout);
    return load(g, &err) ? report_error(&err) : generator_take_turns(g, take_turn);
}

static int run(int n_operands, char **operands) {
    (void)n_operands, (void)operands;
    int status = check_usage();
    if (status) return status;
    Generator g;
    status = generator_open(&g);
    if (!status) status = speculate(&g);
    qn_speculator_free(spec.speculator);
    draft_corpus_free(&spec.corpus);
    quern_model_close(spec.model);
    qn_source_close(spec.source);
    free(spec.fetched);
    generator_close(&g);
    return status;
}

static const Option options[] = {
    {.heading = "Drafting"},
    {.names = "--lookup",
     OPT_SET(&flags.lookup),
     .help = "draft from the prompt and the text so far (the default without a draft model)"},
    {.names = "--no-lookup", OPT_CLEAR(&flags.lookup), .help = "leave that drafter out"},
    {.names = "--corpus",
     .value = "FILE",
     OPT_STRING(&flags.corpus),
     .complete = COMPLETE_FILE,
     .help = "draft from this text too, plain or gzipped"},
    {.names = "--verify",
     OPT_SET(&flags.verify),
     .help = "decode plainly too, print the speed-up, and exit 3 if a token differs"},
    {.names = "-co --color",
     .value = "[on|off|auto]",
     .bare = "on",
     OPT_CALL(parse_auto_switch, &chat_flags.color),
     .choices = CHOICES("on", "off", "auto"),
     .help = "show the accepted tokens in colour; unless it is auto, in a pipe too"},
    {.group = draft_options},
    {.heading = "Options", .group = generation_options},
    {0},
};

static const Section sections[] = {
    {"Drafts",
     "Each round, the drafters guess the next tokens and the model checks them all in one pass. "
     "The "
     "tool times its passes and counts which guesses are right, and then picks the length, zero "
     "included, that should give the most tokens per second. So the counts vary from run to run, "
     "though the tokens do not.\n\n"
     "A model's multi-token-prediction head drafts by default, beside lookup. -md takes one from "
     "a side file, or Gemma 4's assistant, and -hf fetches a repository's mtp- file.\n\n"
     "A draft model's vocabulary is compared with the target's before any weights are read. They "
     "may differ in padding rows, and in up to 128 tokens that one has where the other has padding "
     "or nothing. It reads a prompt's text without the pictures. A corpus is taken byte for byte, "
     "up to 128 MiB."},
    {"Output",
     "The prompt and its cache, pictures, chat, constraints, the context, sampling and the output "
     "are those "
     "of "
     "quern-generate(1). The counts "
     "and the speed go to standard error on a terminal or with -v. --json adds these fields, the "
     "last three only with --verify:\n\n"
     "  n_drafted  guesses that the model checked\n"
     "  n_accept   those of them that are in the output\n"
     "  n_rounds   passes after the prompt\n"
     "  verified   whether plain decoding gave the same tokens\n"
     "  plain_ts   its new tokens per second\n"
     "  speedup    gen_ts over that\n\n"
     "The time that a draft model takes to read the prompt counts in prompt_ts."},
    {0},
};

static const Example examples[] = {
    {"Edit a text that is in the prompt, with no second model.",
     "quern-speculative -m model.gguf -f prompt.txt --color"},
    {"Draft with a small model and by lookup, and see what that gains.",
     "quern-speculative -m large.gguf -md small.gguf --lookup -f prompt.txt --verify"},
    {"Draft from a project's own code.",
     "cat src/*.c | quern-speculative -m model.gguf --corpus - -p 'static void ' -n 200"},
    {0},
};

static const Tool tool = {
    .name = "speculative",
    .summary = "continue a prompt sooner, by checking drafts",
    .usage = "(-m PATH | -hf REPO) [-md PATH] [-p TEXT] [-f FILE] [options]",
    .description = "Writes exactly what quern-generate writes for the same flags and seed, but "
                   "guesses several tokens ahead and checks them in one pass. The guesses come "
                   "from the text so far, a corpus, a prediction head or a smaller model. There is "
                   "nothing to tune.",
    .sections = sections,
    .examples = examples,
    .options = options,
    .run = run,
};

int main(int argc, char **argv) {
    return tool_main(&tool, argc, argv);
}
