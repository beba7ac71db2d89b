/* --prompt-cache, in the format of a saved slot. The text is the context's sequence 0. A windowed
 * or recurrent model cannot be cut back far, so the other sequences hold checkpoints: copies of
 * sequence 0 from places where a later prompt is likely to part from this one. */
#include <stdlib.h>

#include "common/generation.h"
#include "common/outputs.h"

enum { SEQUENCES = 8 };

/* Prompts mostly differ towards their ends. With checkpoints so far before the end, and then ever
 * further, at most about four times the part that changed is read again. */
enum { FIRST_STEP_BACK = 64, STEP_FACTOR = 4 };

static const GenerationFlags *const flags = &generation_flags;

/* Opening */

static QuernStatus take_saved_text(Generator *g, QuernError *err) {
    StateFile file;
    TRY(qn_state_open_text(&file, flags->cache_file, err));
    qn_prompt_free(&g->prompt);
    const QuernStatus status = qn_prompt_copy(&g->prompt, qn_prompt_of_file(&file), err);
    g->cache.tower = file.pictures.tower; /* whose rows stay in use, though it is not loaded */
    qn_file_unmap(&file.mapped);
    g->cache.gave_prompt = true;
    return status;
}

QuernStatus prompt_cache_open(Generator *g, QuernError *err) {
    const char *path = flags->cache_file;
    if (!path) return QUERN_OK;
    if (!*path || qn_is_stdout(path))
        return FAIL(err, QUERN_ERR_ARGUMENT, "--prompt-cache: needs a file of its own");
    if (flags->logits_file && same_place(path, flags->logits_file))
        return FAIL(err, QUERN_ERR_ARGUMENT, "%s: is both the cache and the logits file", path);
    size_t size;
    const QuernStatus status = qn_state_check_path(path, &size, err);
    if (status == QUERN_ERR_FORMAT)
        qn_error_hint(err, "llama.cpp's caches are not read; name a new file");
    TRY(status);
    g->cache.exists = size > 0;
    if (!size && flags->cache_read_only) report_warning("%s: there is no cache to read", path);

    /* Rollback lets a repeated prompt give up its last token, whose logits are needed. */
    g->engine.context.rollback = true;
    g->engine.context.sequences = SEQUENCES;
    const bool is_empty = !flags->chat && !g->converses && !flags->prompt_ids &&
                          !g->prompt_text.size && !flags->images.count;
    return is_empty && size ? take_saved_text(g, err) : QUERN_OK;
}

QuernStatus prompt_cache_claim(Generator *g, QuernError *err) {
    const char *path = flags->cache_file;
    FileId id;
    if (!path) return QUERN_OK;
    if (qn_file_id(&id, path)) {
        for (size_t i = 0; i < g->n_inputs; i++)
            if (same_file(id, g->inputs[i]))
                return FAIL(err, QUERN_ERR_ARGUMENT, "%s: is both the cache and an input", path);
        TRY(generator_protect(g, &id, 1, err));
    }
    if (flags->cache_read_only) return QUERN_OK;
    OutputFile *trial;
    TRY(qn_state_create(&trial, path, err));
    qn_output_close(trial);
    return QUERN_OK;
}

/* Checkpoints */

static int32_t length_of(const Generator *g, int seq) {
    return quern_sequence_length(g->ctx, seq);
}

/* When LongRoPE switches, all the text is read again, with no pages to spare for copies. */
static bool takes_checkpoints(const Generator *g) {
    const Graph *graph = qn_context_graph(g->ctx);
    return g->cache.will_save && (graph->window || graph->recurrent) && !graph->short_context;
}

/* What a prompt would have to read again without this checkpoint; 0 for an empty one. */
static int32_t worth(const Generator *g, int seq) {
    const int32_t length = length_of(g, seq);
    int32_t shorter = 0;
    for (int other = 1; other < SEQUENCES; other++)
        if (other != seq && length_of(g, other) <= length)
            shorter = MAX(shorter, length_of(g, other));
    return length - shorter;
}

void prompt_cache_checkpoint(Generator *g) {
    if (!takes_checkpoints(g) || !length_of(g, 0)) return;
    int spare = 1;
    for (int seq = 2; seq < SEQUENCES; seq++)
        if (worth(g, seq) < worth(g, spare)) spare = seq;
    quern_sequence_copy(g->ctx, spare, 0, NULL);
}

int32_t prompt_cache_next_halt(const Generator *g, int32_t done) {
    const int32_t end = g->prompt.length;
    int32_t halt = end;
    if (!takes_checkpoints(g)) return halt;
    for (int32_t back = FIRST_STEP_BACK; end - back > done; back *= STEP_FACTOR) {
        const int32_t place = qn_prompt_boundary(g->prompt, end - back);
        if (place > done) halt = place;
    }
    return g->cache.n_common > done ? MIN(halt, g->cache.n_common) : halt;
}

void prompt_cache_cut(Generator *g, int32_t length) {
    for (int seq = 1; flags->cache_file && seq < SEQUENCES; seq++)
        quern_sequence_cut(g->ctx, seq, length);
}

/* Reading */

/* It reads all of the tower's weights, so it is asked for only once. */
static uint32_t tower_identity(Generator *g) {
    if (g->tower.vision && !g->cache.has_tower)
        g->cache.tower = qn_vision_identity(g->tower.vision);
    g->cache.has_tower |= g->tower.vision != NULL;
    return g->cache.tower;
}

/* All but the prompt's last token, which has to give logits. */
static int32_t most_reused(const Generator *g) {
    return qn_prompt_boundary(g->prompt, g->prompt.length - 1);
}

static void load_common(Generator *g, const StateFile *file) {
    if (file->extents.each->long_rope != qn_text_is_long(g->ctx, g->prompt.length)) return;
    const Prompt saved = qn_prompt_of_file(file);
    g->cache.n_common = qn_prompt_common(saved, g->prompt);

    /* No logits are saved, so the rows that have to give some are run again. */
    const int32_t length = g->logits_file ? 0 : MIN(g->cache.n_common, most_reused(g));
    int32_t seqs[SEQUENCES];
    for (int seq = 0; seq < SEQUENCES; seq++) seqs[seq] = seq;
    const int n_seqs = qn_context_graph(g->ctx)->short_context ? 1 : SEQUENCES;
    if (length) qn_state_load_start(g->ctx, seqs, n_seqs, file, length);
    g->n_cached = length_of(g, 0);
    report_note("%s: has %d of the prompt's %d tokens, and %d are reused", flags->cache_file,
                g->cache.n_common, g->prompt.length, g->n_cached);
}

/* A prompt without pictures shares no rows with the file, whatever tower they are from. */
static QuernStatus open_file(Generator *g, StateFile *file, QuernError *err) {
    TRY(qn_state_open_long(file, flags->cache_file, g->ctx, &g->cache.identity, err));
    if (!g->prompt.n_spans) return QUERN_OK;
    const uint32_t tower = tower_identity(g);
    const QuernStatus status = qn_state_check_tower(file, flags->cache_file, &tower, err);
    if (status) qn_file_unmap(&file->mapped);
    return status;
}

/* A cache that does not fit only costs time, unless the prompt itself came from it. */
static QuernStatus read_file(Generator *g, QuernError *err) {
    TRY(qn_state_identify(g->ctx, &g->cache.identity, err));
    if (!g->cache.exists) return QUERN_OK;
    StateFile file;
    const QuernStatus status = open_file(g, &file, err);
    if (status == QUERN_ERR_FORMAT && !g->cache.gave_prompt) {
        report_warning("%s; it is not used%s", err->message,
                       flags->cache_read_only ? "" : ", and will be replaced");
        return QUERN_OK;
    }
    TRY(status);
    load_common(g, &file);
    qn_file_unmap(&file.mapped);
    return QUERN_OK;
}

QuernStatus prompt_cache_load(Generator *g, QuernError *err) {
    PromptCache *cache = &g->cache;
    if (!flags->cache_file) return QUERN_OK;
    if (cache->was_read) { /* a later turn of a conversation */
        prompt_cache_cut(g, g->n_cached);
        cache->n_common = 0;
        cache->has_prompt = true;
    } else {
        TRY(read_file(g, err));
        cache->was_read = true;
        const int32_t length = g->prompt.length;
        cache->has_prompt = cache->n_common == length && g->n_cached == most_reused(g);
    }
    cache->will_save = !flags->cache_read_only && (!cache->has_prompt || flags->cache_all);
    prompt_cache_checkpoint(g);
    return QUERN_OK;
}

/* Writing */

/* The longest checkpoint that can be cut back further than this sequence; 0 if there is none. */
static int next_checkpoint(const Generator *g, int after) {
    int best = 0;
    for (int seq = 1; seq < SEQUENCES; seq++) {
        const int32_t length = length_of(g, seq);
        if (!length || length > length_of(g, after)) continue;
        if (qn_sequence_floor(g->ctx, seq) >= qn_sequence_floor(g->ctx, after)) continue;
        if (!best || length > length_of(g, best)) best = seq;
    }
    return best;
}

static QuernStatus save(Generator *g, QuernError *err) {
    SavedSequence list[SEQUENCES] = {{0, length_of(g, 0)}};
    int count = 1;
    for (int seq = 0; (seq = next_checkpoint(g, seq));)
        list[count++] = (SavedSequence){seq, length_of(g, seq)};

    const Prompt text = g->gen.sequence;
    const SavedPictures pictures = {text.spans, text.n_spans, tower_identity(g)};
    OutputFile *file;
    size_t size;
    TRY(qn_state_create(&file, flags->cache_file, err));
    QuernStatus status = qn_state_write(g->ctx, list, count, text.ids, &pictures,
                                        &g->cache.identity, file, &size, err);
    if (!status) status = qn_output_commit(file, err);
    qn_output_close(file);
    return status;
}

QuernStatus prompt_cache_save_prompt(Generator *g, QuernError *err) {
    return g->cache.will_save && !g->cache.has_prompt ? save(g, err) : QUERN_OK;
}

/* A text that lost its middle would match no prompt, so the file then stays as it is. */
QuernStatus prompt_cache_save_text(Generator *g, QuernError *err) {
    const Generation *gen = &g->gen;
    if (!g->cache.will_save || !flags->cache_all || !gen->n_predicted || gen->n_dropped)
        return QUERN_OK;
    quern_sequence_cut(g->ctx, 0, gen->sequence.length - 1); /* drafts may have run past the end */
    TRY(generator_read_up_to(g, gen->sequence.length, err));
    return save(g, err);
}
