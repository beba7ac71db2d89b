/* libFuzzer targets for the parsers. scripts/fuzz builds, seeds and runs them. */
#pragma once

#include "format/gguf.h"

typedef void Target(Text input);

Target fuzz_model, fuzz_adapter, fuzz_checkpoint, fuzz_npz, fuzz_imatrix, fuzz_logits;
Target fuzz_tasks;
Target fuzz_rwkv;
Target fuzz_image, fuzz_tower;
Target fuzz_peft, fuzz_card;
Target fuzz_prompts, fuzz_passages, fuzz_rerank_template;
Target fuzz_vocab, fuzz_spm, fuzz_tokenizer, fuzz_template, fuzz_grammar, fuzz_samplers;
Target fuzz_examples, fuzz_saved_run;
Target fuzz_key_value, fuzz_manifest;
Target fuzz_cache, fuzz_request, fuzz_picture_request, fuzz_embed_request, fuzz_hub, fuzz_cpus;

/* Takes from `input` what comes before its first zero, or all of it, and drops the zero. */
Text take_part(Text *input);

/* Writes a file in the working folder. Weights would only slow the search down, so an input holds
 * a header alone, and `filler` bytes of small numbers are put after it. */
void put_file(const char *name, Text contents, size_t filler);

/* Reads both ends, for the sanitizer to see. */
void touch(const void *data, size_t size);

/* A failure must be described. Returns whether the call succeeded. */
bool succeeded(QuernStatus status, const QuernError *err);
#define OK(call) succeeded((err = (QuernError){0}, call), &err)
