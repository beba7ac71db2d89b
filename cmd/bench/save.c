/* Writes shapes as GGUF files, with a made-up SentencePiece vocabulary: other programs want one. */
#include "save.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>

#include "export/export.h"
#include "harness/settings.h"
#include "tokenizer/tokens.h"

enum { SPELLING_SIZE = 16 };

/* The special tokens have SentencePiece's usual ids, and the bytes follow them. */
static TokenType spell_token(char spelling[SPELLING_SIZE], int id) {
    static const char *const specials[] = {"<unk>", "<s>", "</s>"};
    const int byte = id - (int)COUNT(specials);
    if (byte < 0) {
        snprintf(spelling, SPELLING_SIZE, "%s", specials[id]);
        return id ? TOKEN_CONTROL : TOKEN_UNKNOWN;
    }
    if (byte < 256) {
        snprintf(spelling, SPELLING_SIZE, "<0x%02X>", byte);
        return TOKEN_BYTE;
    }
    snprintf(spelling, SPELLING_SIZE, "t%d", id);
    return TOKEN_NORMAL;
}

static QuernStatus export_with_vocab(const Source *source, const char *path, QuernError *err) {
    const size_t n = qn_gguf_tensor(qn_source_gguf(source), "token_embd.weight")->dims[1];
    char(*spellings)[SPELLING_SIZE] = calloc(n, sizeof(*spellings));
    Text *tokens = calloc(n, sizeof(*tokens));
    int32_t *kinds = calloc(n, sizeof(*kinds));
    float *scores = calloc(n, sizeof(*scores));
    QuernStatus status = spellings && tokens && kinds && scores ? QUERN_OK : FAIL_MEMORY(err);
    for (size_t id = 0; !status && id < n; id++) {
        kinds[id] = spell_token(spellings[id], (int)id);
        tokens[id] = text_of(spellings[id]);
    }
    const Text model = TEXT("llama");
    const GgufKey keys[] = {
        {"tokenizer.ggml.model", GGUF_STRING, false, 1, &model},
        {"tokenizer.ggml.tokens", GGUF_STRING, true, n, tokens},
        {"tokenizer.ggml.token_type", GGUF_I32, true, n, kinds},
        {"tokenizer.ggml.scores", GGUF_F32, true, n, scores},
    };
    const ExportParams params = {.keys = keys, .n_keys = COUNT(keys)};
    if (!status) status = qn_export(source, path, &params, err);
    free(scores);
    free(kinds);
    free(tokens);
    free(spellings);
    return status;
}

static QuernStatus save_shape(const char *folder, const Row *row, QuernError *err) {
    const char *shape = row_text(row, "shape"), *preset = row_text(row, "preset");
    char path[PATH_MAX];
    if (snprintf(path, sizeof(path), "%s/%s-%s.gguf", folder, shape, preset) >= PATH_MAX)
        return FAIL(err, QUERN_ERR_ARGUMENT, "--save-shapes: the name is too long");
    Source *source;
    TRY(qn_source_shape(&source, shape, preset, err));
    const QuernStatus status = export_with_vocab(source, path, err);
    qn_source_close(source);
    if (!status) report_note("wrote %s", path);
    return status;
}

int save_shapes(const char *folder) {
    QuernError err;
    json_auto_t *rows = json_array();
    if (!*folder) return report_usage("--save-shapes: the folder's name is empty");
    if (!option_given("--shape") || option_given("-m") || option_given("-hf"))
        return report_usage("--save-shapes: takes --shape, and no other model");
    if (settings_plan(rows, &err)) return report_usage_error(&err);
    for (size_t i = 0; i < json_array_size(rows); i++) {
        const Row *row = json_array_get(rows, i);
        if (i && rows_agree(row, json_array_get(rows, i - 1), "model_filename")) continue;
        if (save_shape(folder, row, &err)) return report_error(&err);
    }
    return EXIT_OK;
}
