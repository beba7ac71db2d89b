/* quern-finetune's data, and its saved runs. */
#include <stdlib.h>
#include <zlib.h>

#include "../../cmd/finetune/data.h"
#include "fuzz.h"
#include "tokenizer/encode.h"
#include "train/saved_run.h"

static QuernError err;

static void check_texts(const Dataset *data, int32_t most_rows) {
    for (size_t i = 0; i < count_texts(data); i++) {
        const TrainText *text = text_number(data, i);
        const int32_t *tokens = tokens_of(data, text), n_rows = text->length - 1;
        if (n_rows < 1 || n_rows > most_rows || text->n_targets < 1) abort();
        if (tokens[0] & IS_TARGET || !(tokens[n_rows] & IS_TARGET)) abort();
    }
}

/* A letter of settings, a template that may be empty, a zero, and the file. */
void fuzz_examples(Text input) {
    enum { LENGTH = 48 };
    static QuernVocab *vocab;
    if (!vocab && quern_vocab_open(&vocab, "../served.gguf", &err)) abort();
    const Text head = take_part(&input);
    if (!head.size) return;
    DataReader reader = {.vocab = vocab,
                         .vocab_size = qn_vocab_size(vocab),
                         .overlong = head.data[0] & 3,
                         .window = LENGTH,
                         .max_length = LENGTH,
                         .parses_special = head.data[0] & 4,
                         .chats = head.data[0] & 8};
    const Text template = {head.data + 1, head.size - 1};
    if (template.size && !OK(qn_chat_open(&reader.chat, vocab, template, &err))) return;
    char *copy = malloc(input.size + 1);
    if (!copy) abort();
    memcpy(copy, input.data, input.size);
    Dataset data = {0};
    if (OK(read_examples(&reader, &data, false, "data", copy, input.size, &err)) &&
        OK(qn_dataset_split(&data, 0.5, 0, &err))) {
        check_texts(&data, LENGTH);
        if (!qn_dataset_totals(&data, false).n_texts) abort();
    }
    qn_dataset_free(&data);
    qn_chat_close(reader.chat);
    free(copy);
}

/* A file without its checksum, which no search would find, for a run with two values. */
void fuzz_saved_run(Text input) {
    enum { N_VALUES = 2, N_STEPS = 4 };
    const uint32_t sum = (uint32_t)crc32_z(0, (const Bytef *)input.data, input.size);
    Buffer file = {0};
    buffer_add(&file, input.data, input.size);
    buffer_add(&file, &sum, sizeof(sum));
    put_file("state", text_at(file.data, file.size), 0);
    free(file.data);

    float values[N_VALUES], kept[N_VALUES], moments[2 * N_VALUES];
    Losses losses[N_STEPS + 1];
    TrainLoop t = {.params.schedule.n_steps = N_STEPS,
                   .parameters = &(Parameters){.values = values, .count = N_VALUES},
                   .loader.order = &(uint32_t){0},
                   .losses = losses,
                   .moments = moments,
                   .kept = kept};
    const RunIdentity run = {.settings = &(RunSetting){"--lr", "1"}, .n_settings = 1};
    SavedRun saved;
    if (OK(qn_saved_run_open(&saved, "state", &err)) &&
        OK(qn_saved_run_check(&saved, &run, &err)) && OK(qn_saved_run_restore(&saved, &t, &err)))
        touch(&losses[MAX(t.progress.kept_step, 0)], sizeof(Losses));
    qn_file_unmap(&saved.file);
}
