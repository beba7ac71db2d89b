#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "fuzz.h"

static const struct {
    const char *name;
    Target *run;
} targets[] = {
    {"model", fuzz_model},
    {"adapter", fuzz_adapter},
    {"peft", fuzz_peft},
    {"card", fuzz_card},
    {"checkpoint", fuzz_checkpoint},
    {"tower", fuzz_tower},
    {"npz", fuzz_npz},
    {"imatrix", fuzz_imatrix},
    {"logits", fuzz_logits},
    {"key-value", fuzz_key_value},
    {"manifest", fuzz_manifest},
    {"tasks", fuzz_tasks},
    {"examples", fuzz_examples},
    {"saved-run", fuzz_saved_run},
    {"vocab", fuzz_vocab},
    {"spm", fuzz_spm},
    {"rwkv", fuzz_rwkv},
    {"tokenizer", fuzz_tokenizer},
    {"template", fuzz_template},
    {"grammar", fuzz_grammar},
    {"samplers", fuzz_samplers},
    {"cache", fuzz_cache},
    {"request", fuzz_request},
    {"picture-request", fuzz_picture_request},
    {"embed-request", fuzz_embed_request},
    {"cpus", fuzz_cpus},
    {"hub", fuzz_hub},
    {"image", fuzz_image},
    {"prompts", fuzz_prompts},
    {"passages", fuzz_passages},
    {"rerank-template", fuzz_rerank_template},
};

static Target *target;

int LLVMFuzzerInitialize(int *argc, char ***argv);
int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

int LLVMFuzzerInitialize(int *argc, char ***argv) {
    (void)argc, (void)argv;
    const char *name = getenv("FUZZ_TARGET");
    for (size_t i = 0; name && i < COUNT(targets); i++)
        if (!strcmp(name, targets[i].name)) target = targets[i].run;
    if (target) return 0;
    for (size_t i = 0; i < COUNT(targets); i++) puts(targets[i].name);
    exit(name != NULL);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    target((Text){(const char *)data, size});
    return 0;
}

Text take_part(Text *input) {
    const Text part = {input->data, strnlen(input->data, input->size)};
    const size_t taken = MIN(part.size + 1, input->size);
    *input = (Text){input->data + taken, input->size - taken};
    return part;
}

void put_file(const char *name, Text contents, size_t filler) {
    static uint8_t small[1 << 16];
    for (size_t i = 0; !small[sizeof(small) - 1]; i++) small[i] = 0x20 + i * i % 29;
    remove(name); /* ext4 sends a file that was truncated to the disk when it is closed */
    FILE *file = fopen(name, "we");
    if (!file) abort();
    fwrite(contents.data, 1, contents.size, file);
    for (size_t i = 0; i < filler; i += sizeof(small))
        fwrite(small, 1, MIN(sizeof(small), filler - i), file);
    if (fclose(file)) abort();
}

void touch(const void *data, size_t size) {
    const volatile uint8_t *bytes = data;
    if (size) (void)bytes[0], (void)bytes[size - 1];
}

bool succeeded(QuernStatus status, const QuernError *err) {
    if (status && !err->message[0]) abort();
    return !status;
}
