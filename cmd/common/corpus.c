#include "common/corpus.h"
#include "common/flags.h"

#include <stdlib.h>

#include "common/input.h"

enum { MAX_CORPUS_BYTES = 1 << 30 };

QuernStatus corpus_read(Corpus *corpus, const char *path, QuernError *err) {
    TextInput input;
    *corpus = (Corpus){0};
    TRY(input_open(&input, path, err));
    corpus->name = input.name;
    corpus->id = input.id;
    const QuernStatus status =
        input_read_text(&input, MAX_CORPUS_BYTES, &corpus->text, &corpus->size, err);
    input_close(&input);
    return status;
}

static QuernStatus corpus_cut(const Corpus *corpus, Chunks *chunks, const char *model,
                              const ChunkParams *params, QuernError *err) {
    QuernVocab *vocab;
    *chunks = (Chunks){0};
    TRY(open_model_vocab(&vocab, model, err));
    const QuernStatus status =
        qn_chunks_cut(chunks, vocab, (Text){corpus->text, corpus->size}, corpus->name, params, err);
    quern_vocab_close(vocab);
    return status;
}

QuernStatus read_chunks(Chunks *chunks, FileId *id, const char *path, const char *model,
                        const ChunkParams *params, QuernError *err) {
    Corpus corpus;
    *chunks = (Chunks){0};
    TRY(corpus_read(&corpus, path, err));
    *id = corpus.id;
    const QuernStatus status = corpus_cut(&corpus, chunks, model, params, err);
    free(corpus.text);
    return status;
}
