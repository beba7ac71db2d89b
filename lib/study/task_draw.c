/* Drawing some of a file's tasks. Scores on a part can be compared only if it is the same part, so
 * these are the draws of llama-perplexity as it is built with libstdc++. */
#include <stdlib.h>

#include "study/task_file.h"

/* MT19937, with the seed 1. */
enum { MT_WORDS = 624, MT_SHIFT = 397 };

typedef struct Twister {
    uint32_t words[MT_WORDS];
    int next;
} Twister;

static void twister_seed(Twister *t) {
    *t = (Twister){.words = {1}};
    for (uint32_t i = 1; i < MT_WORDS; i++)
        t->words[i] = 1812433253u * (t->words[i - 1] ^ t->words[i - 1] >> 30) + i;
}

static uint32_t twister_next(Twister *t) {
    const int i = t->next;
    t->next = (i + 1) % MT_WORDS;
    const uint32_t joined = (t->words[i] & 0x80000000u) | (t->words[t->next] & 0x7fffffffu);
    uint32_t x = t->words[(i + MT_SHIFT) % MT_WORDS] ^ joined >> 1 ^ (joined & 1) * 0x9908b0dfu;
    t->words[i] = x;
    x ^= x >> 11;
    x ^= x << 7 & 0x9d2c5680u;
    x ^= x << 15 & 0xefc60000u;
    return x ^ x >> 18;
}

/* Each takes one of the n numbers out of `left`. HellaSwag's is uniform by Lemire's method, and
 * keeps the order of the rest. */
static uint32_t draw_exactly(Twister *t, uint32_t *left, uint32_t n) {
    uint64_t product;
    do {
        product = (uint64_t)twister_next(t) * n;
    } while ((uint32_t)product < -n % n);
    const uint32_t at = product >> 32, drawn = left[at];
    memmove(left + at, left + at + 1, (n - 1 - at) * sizeof(*left));
    return drawn;
}

static uint32_t draw_by_float(Twister *t, uint32_t *left, uint32_t n) {
    const float place = (float)twister_next(t) * 0x1p-32f * (float)n;
    const uint32_t at = MIN((uint32_t)place, n - 1), drawn = left[at];
    left[at] = left[n - 1];
    return drawn;
}

QuernStatus qn_tasks_draw(TaskSet *set, size_t count, QuernError *err) {
    const bool is_hellaswag = set->kind == TASKS_HELLASWAG; /* which is shuffled even if whole */
    uint32_t n = task_count(set);
    if (!count || count > n) count = n;
    /* llama-perplexity overlooks such a row, and so never draws it. */
    if (set->kind == TASKS_WINOGRANDE && set->last_unended && count < n) n--;
    if (count == n && !is_hellaswag) {
        set->tasks.size = count * sizeof(Task);
        return QUERN_OK;
    }

    uint32_t *left = calloc(n, sizeof(*left));
    if (!left) return FAIL_MEMORY(err);
    for (uint32_t i = 0; i < n; i++) left[i] = i;
    Twister twister;
    twister_seed(&twister);
    Buffer drawn = {0};
    for (; count && n; count--, n--) {
        const uint32_t i = (is_hellaswag ? draw_exactly : draw_by_float)(&twister, left, n);
        buffer_add(&drawn, task_at(set, i), sizeof(Task));
    }
    free(left);
    free(set->tasks.data);
    set->tasks = drawn;
    return drawn.failed ? FAIL_MEMORY(err) : QUERN_OK;
}
