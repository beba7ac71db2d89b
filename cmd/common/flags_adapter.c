#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common/flags.h"

enum { MAX_ADAPTERS = 64 };

static QuernAdapter adapters[MAX_ADAPTERS];
static size_t n_adapters;

static QuernStatus add(const char *path, size_t size, double scale, QuernError *err) {
    if (!size) return FAIL(err, QUERN_ERR_ARGUMENT, "a file's name is empty");
    if (n_adapters == MAX_ADAPTERS)
        return FAIL(err, QUERN_ERR_ARGUMENT, "more than %d adapters", MAX_ADAPTERS);
    const char *copy = strndup(path, size); /* lasts until the tool ends */
    if (!copy) return FAIL_MEMORY(err);
    adapters[n_adapters++] = (QuernAdapter){copy, (float)scale};
    return QUERN_OK;
}

static QuernStatus add_scaled(const char *item, QuernError *err) {
    const char *colon = strrchr(item, ':');
    double scale;
    if (!colon) return FAIL(err, QUERN_ERR_ARGUMENT, "'%.200s' is not FILE:SCALE", item);
    TRY(parse_real(colon + 1, -1e6, 1e6, &scale, err));
    return add(item, colon - item, scale, err);
}

static QuernStatus add_plain(const char *item, QuernError *err) {
    return add(item, strlen(item), 1, err);
}

/* Commas part the items, as in llama.cpp, unless they belong to the name of a file. */
static QuernStatus add_list(const char *text, bool scaled, QuernError *err) {
    char *list = strdup(text);
    if (!list) return FAIL_MEMORY(err);
    char *colon = scaled ? strrchr(list, ':') : NULL;
    if (colon) *colon = '\0';
    const char *separators = access(list, F_OK) ? "," : "";
    if (colon) *colon = ':';

    QuernStatus status = QUERN_OK;
    for (char *rest = list, *item; !status && (item = strsep(&rest, separators));)
        status = (scaled ? add_scaled : add_plain)(item, err);
    free(list);
    return status;
}

static QuernStatus take_plain(void *target, const char *text, QuernError *err) {
    (void)target;
    return add_list(text, false, err);
}

static QuernStatus take_scaled(void *target, const char *text, QuernError *err) {
    (void)target;
    return add_list(text, true, err);
}

const Option adapter_options[] = {
    {.names = "--lora",
     .value = "FILE",
     OPT_CALL(take_plain, NULL),
     .complete = COMPLETE_GGUF,
     .help = "apply a LoRA adapter, a GGUF file or a PEFT folder; repeat the flag or use commas "
             "for several"},
    {.names = "--lora-scaled",
     .value = "FILE:SCALE",
     OPT_CALL(take_scaled, NULL),
     .complete = COMPLETE_GGUF,
     .help = "the same, with the adapter's effect multiplied by a number"},
    {0},
};

const QuernAdapter *flag_adapters(size_t *count) {
    *count = n_adapters;
    return adapters;
}
