/* One continuation of one prompt: its tokens, its text, its sampler and grammar, and why it ended.
 * It runs no model. The tools and the scheduler each bring their own loop:
 *
 *     qn_generation_init(), qn_generation_start()
 *     while `finish` is not set:
 *         qn_generation_shift(), if it is full
 *         evaluate the part of `sequence` that the context lacks
 *         qn_generation_sample() and qn_generation_take() with the last logits
 *         show what qn_stream_take() gives of `stream`
 *
 * A round of speculation samples several tokens, and is followed by a qn_generation_take() for
 * each.
 */
#pragma once

#include "base/buffer.h"
#include "generate/prompt.h"
#include "generate/speculate.h"
#include "generate/stream.h"
#include "grammar/grammar.h"

/* The finish reason. If a token gives several, the first in this order counts. */
typedef enum Finish {
    FINISH_NOT_YET,
    FINISH_EOS,     /* at an end-of-generation token */
    FINISH_STOP,    /* at a stop string, which is `stream.stop` */
    FINISH_INDENT,  /* n_indent */
    FINISH_LIMIT,   /* n_predict */
    FINISH_CONTEXT, /* the context is full */
    FINISH_TIME,    /* max_predict_seconds */
    FINISH_FAILED,  /* for a caller to report a failure with; a generation returns a status */
} Finish;

/* Lets a text go on in a full context, by dropping tokens from its middle. */
typedef struct ContextShift {
    bool on;
    int32_t n_keep;    /* of the prompt's first tokens, beside a BOS; negative for all of them */
    int32_t n_discard; /* of those that follow; 0 for half */
    bool keeps_output; /* or else a shift also lets go of the new tokens and of the text shown */

    /* A conversation's prompts all keep the same start. These are the length of its first prompt,
     * or 0 for this one, and the tokens that this one has already lost. */
    int32_t n_prompt;
    int64_t n_dropped;
} ContextShift;

typedef struct Discard {
    int32_t first, count;
} Discard;

/* What each shift drops: nothing, if it is off or the kept tokens leave too few. `n_prompt` must be
 * set, and `vocab` may be NULL. A picture of the prompt that is kept in part is kept whole. */
Discard qn_shift_discard(const ContextShift *shift, Prompt prompt, const QuernVocab *vocab,
                         int32_t context_length);

/* What the pointers name must outlast the generation. */
typedef struct GenerationParams {
    int32_t n_predict; /* the most new tokens; negative for no limit */

    /* Its `vocab` gives the text; without one there is none, and no token ends the generation. Its
     * `matcher` must be NULL, and is made from the grammar. */
    Sampling sampling;
    const Grammar *grammar; /* or NULL */

    const Text *stops; /* none is empty */
    size_t n_stops;
    int32_t n_indent; /* a line after the first that is indented by less ends the text */
    int32_t n_probs;  /* alternatives whose logprobs are wanted with each token */

    /* 0 for none. It counts from the first token, and ends only a text that has a newline. */
    double max_predict_seconds;

    /* If set, it stands in for quern_token_text(). */
    Text (*spell)(const void *arg, int32_t id);
    const void *spell_arg;
    bool special; /* without `spell`, control tokens are spelled, even one that ends the text */

    ContextShift shift;
} GenerationParams;

typedef struct Generation {
    GenerationParams params;
    int32_t vocab_size;

    Prompt sequence;     /* its own copy of the prompt, which grows by each token that is taken */
    int32_t n_prompt;    /* the prompt's part of that */
    int32_t n_predicted; /* the rest, with any token that ended the text */
    int32_t max_length;  /* of the sequence, where n_predict or the context ends it */
    TextStream stream;
    Finish finish;
    bool opens_text; /* an encoder-decoder's answer continues nothing, and has no text yet */

    /* A shift takes tokens out of `sequence`, but not off n_prompt and n_predicted. */
    Discard discard;
    int64_t n_dropped;
    Buffer predicted; /* with keeps_output, the new tokens */

    double first_token;     /* when it was taken, by qn_seconds(); 0 until then */
    double predict_seconds; /* from then to the latest */

    /* From qn_generation_start() to qn_generation_stop(). */
    QuernSampler *sampler;
    Matcher *matcher; /* NULL without a grammar */
} Generation;

/* Refuses the settings that qn_generation_start() would, for a caller that starts much later. */
QuernStatus qn_generation_check_sampling(const Sampling *sampling, int32_t vocab_size,
                                         QuernError *err);

/* Refuses shifting for a model that cannot do it. */
QuernStatus qn_generation_check_shift(const ContextShift *shift, const Graph *graph,
                                      QuernError *err);

/* Takes a prompt that has passed qn_prompt_start_answer() and qn_prompt_check(). If there is no
 * room for a new token, `finish` is set at once. Free the generation even after a failure. */
QuernStatus qn_generation_init(Generation *g, Prompt prompt, const GenerationParams *params,
                               int32_t vocab_size, int32_t context_length, QuernError *err);

/* Allocates what is large, and so should not be held while a request waits in a queue: the sampler,
 * the matcher, and room for max_length tokens. From here on the sequence's ids do not move. */
QuernStatus qn_generation_start(Generation *g, QuernError *err);

/* Picks the next token, moves the matcher past it, and writes it just after the sequence. */
QuernStatus qn_generation_sample(Generation *g, const float *logits, QuernError *err);

/* The generation's part in a round of qn_speculate(), which likewise writes its tokens after the
 * sequence. `seq` is the context's sequence that holds it. */
Turn qn_generation_turn(const Generation *g, int32_t seq);

/* With n_probs, writes 1 + n_probs logprobs for the token that was sampled from these logits and is
 * yet to be taken, as qn_token_logprobs() does. */
void qn_generation_logprobs(const Generation *g, const float *logits, TokenLogprob *logprobs);

/* Appends that token, adds its text to the stream with this mark, and sets `finish` if the
 * generation is over. If the token's logit is not finite, it fails and takes nothing. */
QuernStatus qn_generation_take(Generation *g, const float *logits, bool marked, QuernError *err);

/* Whether it has to be shifted before the next token is sampled. Never, unless shifting is on. */
bool qn_generation_is_full(const Generation *g);

/* Takes `discard` out of the sequence, and the rest of any picture in which that ends. The caller
 * cuts its context back to `discard.first`, and shows the drafters the new text. */
void qn_generation_shift(Generation *g);

/* Its n_predicted new tokens. With shifting, that needs keeps_output. */
const int32_t *qn_generation_predicted(const Generation *g);

/* The token that was taken last. */
int32_t qn_generation_last(const Generation *g);

/* The first frees the sampler and the matcher, and the second everything. Both accept a zeroed
 * generation, and may be repeated. */
void qn_generation_stop(Generation *g);
void qn_generation_free(Generation *g);
