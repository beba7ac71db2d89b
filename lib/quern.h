/* quern: run GGUF language models.
 *
 * The library never prints, exits or aborts. A function that can fail returns a QuernStatus and,
 * if its last argument is not NULL, describes the failure there. In parameter structs zero means
 * the default, and so does a NULL struct; name the fields that you set, since more may be added.
 *
 * Models and vocabularies may be shared between threads. A context or a sampler serves one thread
 * at a time. Every close and free function accepts NULL.
 */
#ifndef QUERN_H
#define QUERN_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

const char *quern_version(void);

typedef enum QuernStatus {
    QUERN_OK,
    QUERN_ERR_ARGUMENT,    /* the call asked for something impossible */
    QUERN_ERR_IO,          /* the system or the network refused */
    QUERN_ERR_FORMAT,      /* a file is damaged, or is not what it should be */
    QUERN_ERR_UNSUPPORTED, /* a sound file needs something that quern lacks */
    QUERN_ERR_MEMORY,
    QUERN_ERR_FULL, /* the context has no room for the batch */
} QuernStatus;

typedef struct QuernError {
    QuernStatus status;
    char message[1024]; /* "what: why" */
    char hint[256];     /* what to do about it; may be empty */
} QuernError;

/* Vocabularies */

typedef struct QuernVocab QuernVocab;

enum {
    QUERN_ADD_SPECIAL = 1,   /* add the tokens, such as BOS, that the model expects around text */
    QUERN_PARSE_SPECIAL = 2, /* read the spelling of a control token as that token */
};

/* Reads only the vocabulary of a GGUF file, a checkpoint folder or a tokenizer.json. */
QuernStatus quern_vocab_open(QuernVocab **vocab, const char *path, QuernError *err);
void quern_vocab_close(QuernVocab *vocab);

/* Takes the text byte for byte. Release *ids with free(). */
QuernStatus quern_tokenize(const QuernVocab *vocab, const char *text, size_t size, unsigned flags,
                           int32_t **ids, size_t *n_ids, QuernError *err);

/* The bytes that a token adds to running text, which may be part of a character. They last as long
 * as the vocabulary and are not terminated. Control tokens and unknown ids add none. */
const char *quern_token_text(const QuernVocab *vocab, int32_t id, size_t *size);

/* Whether generation should stop at this token. */
bool quern_token_ends_text(const QuernVocab *vocab, int32_t id);

/* Models */

typedef struct QuernModel QuernModel;
typedef struct QuernContextParams QuernContextParams;

/* A LoRA adapter in a GGUF file. */
typedef struct QuernAdapter {
    const char *path;
    float scale; /* 1 applies it as it was trained; with 0 it is only checked */
} QuernAdapter;

/* Where threads run, among the CPUs that the calling thread may use. By default they are bound only
 * in ways that suit several processes too. A caller is bound at most while it loads a weight or
 * computes a pass. */
typedef struct QuernCpus {
    const char *mask; /* hexadecimal, with CPU 0 in the lowest bit; with no bit set, all */
    bool strict;      /* pin each thread to one CPU of the mask */
    /* "distribute" spreads threads and weights over the NUMA nodes, "isolate" keeps to the node
     * that the process is on, and "numactl" leaves both to the system. */
    const char *numa;
} QuernCpus;

typedef struct QuernModelParams {
    /* "cpu" (the default), "cuda0", "vulkan0"..., or "auto": the first discrete GPU that passes a
     * self-test, or else the CPU. The test runs on first use, and its verdict is kept under
     * XDG_CACHE_HOME. */
    const char *device;
    const char *isa; /* "scalar", "avx2", "avx512" or "neon"; default: the best available */
    int threads;     /* for loading; default: the physical cores this process may use */

    const QuernAdapter *adapters; /* their effects add up */
    size_t n_adapters;

    /* A GPU gets this many of the last layers. By default it gets as many as fit beside one context
     * with these parameters. The CPU runs the rest, and all attention if they name a q4_0 cache. */
    int32_t gpu_layers;
    const QuernContextParams *context;

    QuernCpus cpus; /* weights lie on the NUMA nodes of the threads that load them */
} QuernModelParams;

/* Opens a GGUF file, split or not, or a Hugging Face checkpoint folder. */
QuernStatus quern_model_open(QuernModel **model, const char *path, const QuernModelParams *params,
                             QuernError *err);

/* Contexts keep their model alive, so the two can be released in either order. */
void quern_model_close(QuernModel *model);

int32_t quern_model_vocab_size(const QuernModel *model);
int32_t quern_model_context_length(const QuernModel *model);

/* The GPU that runs all or part of the model, such as "cuda0", or else "cpu". */
const char *quern_model_device(const QuernModel *model);

/* A line for the user that says why a GPU was passed over, or got only some layers; or "". */
const char *quern_model_notice(const QuernModel *model);

/* Contexts hold the history of one or more sequences, numbered from 0. */

typedef struct QuernContext QuernContext;

// NOLINTNEXTLINE(clang-analyzer-optin.performance.Padding): new fields go at the end
struct QuernContextParams {
    /* Tokens over all sequences. The default is the model's context length, or as much of it as
     * fits in memory. */
    int32_t length;

    int32_t sequences;      /* default 1 */
    int32_t pass_rows;      /* rows computed at once; default 512 */
    int threads;            /* default: the performance cores this process may use */
    const char *key_type;   /* "f32", "f16" (the default), "q8_0" or "q4_0" */
    const char *value_type; /* likewise */
    bool rollback;          /* let a recurrent model be cut back too; it takes more memory */
    QuernCpus cpus;

    /* For passes of more than one row. The defaults are `threads` if that is set, or else all the
     * physical cores; and, unless a mask is given here, `cpus`. */
    int batch_threads;
    QuernCpus batch_cpus;

    /* Products with BF16 weights round their inputs to BF16, which loses accuracy. A CPU with
     * AVX512-BF16 then uses its dot product, whose bits may differ from other machines'. GPUs
     * ignore it. */
    bool bf16_inputs;
};

QuernStatus quern_context_new(QuernContext **ctx, QuernModel *model,
                              const QuernContextParams *params, QuernError *err);
void quern_context_free(QuernContext *ctx);

/* The most tokens that one of its sequences can hold. */
int32_t quern_context_length(const QuernContext *ctx);

/* Each row appends one token to its sequence. Rows of different sequences may come in any order. */
typedef struct QuernBatch {
    int32_t n_rows;
    const int32_t *tokens;
    const int32_t *sequences; /* default: all 0 */
    const int32_t *positions; /* if given, each must be the next of its sequence */
    const bool *wanted;       /* rows to get logits for; default: the last of each sequence */
} QuernBatch;

/* Runs a batch of any size. A refused batch changes nothing. On the CPU a row's logits depend only
 * on the model, the cache types, `bf16_inputs` and the tokens of its sequence up to that row. An
 * encoder is refused. With LongRoPE a sequence is computed again as it passes the model's original
 * length, and then shares no history. */
QuernStatus quern_eval(QuernContext *ctx, const QuernBatch *batch, QuernError *err);

/* The logits of a row of the latest batch, valid until the next; NULL if they were not wanted.
 * Negative rows count from the end. */
const float *quern_logits(const QuernContext *ctx, int32_t row);

/* The number of tokens in a sequence. */
int32_t quern_sequence_length(const QuernContext *ctx, int32_t seq);

/* Replaces sequence `to` with a copy of `from`. The two store their common history once. */
QuernStatus quern_sequence_copy(QuernContext *ctx, int32_t to, int32_t from, QuernError *err);

/* Cuts a sequence back to at most `length` tokens, and returns the length that could be kept.
 * Models with sliding windows or recurrent layers forget what a deep cut would need, and then keep
 * nothing. Going back up to 16 tokens from the longest that the sequence has been always works,
 * though with recurrent layers only if the context asked for rollback. */
int32_t quern_sequence_cut(QuernContext *ctx, int32_t seq, int32_t length);

void quern_sequence_drop(QuernContext *ctx, int32_t seq);

/* Sampling */

typedef struct QuernSampler QuernSampler;

/* All zero picks the likeliest token. */
typedef struct QuernSamplerParams {
    uint64_t seed;
    float temperature;
    int32_t top_k;         /* 0: off */
    float top_p;           /* 0 or 1: off */
    float min_p;           /* 0: off */
    float repeat_penalty;  /* 0 or 1: off */
    int32_t repeat_window; /* how many of the latest tokens are penalized; 0: all */
    const int32_t *banned; /* tokens never to pick; copied */
    size_t n_banned;
} QuernSamplerParams;

QuernStatus quern_sampler_new(QuernSampler **sampler, int32_t vocab_size,
                              const QuernSamplerParams *params, QuernError *err);
void quern_sampler_free(QuernSampler *sampler);

/* Picks the token that follows `history`. The choice depends on nothing but the parameters and
 * these arguments, so any step can be replayed. */
int32_t quern_sample(QuernSampler *sampler, const float *logits, const int32_t *history,
                     size_t n_history);

#ifdef __cplusplus
}
#endif

#endif
