/* Embeddings and reranking. */
#include <math.h>
#include <stdlib.h>

#include "media.h"

typedef struct Item {
    Buffer ids, values;
    size_t index;
} Item;

typedef struct TextList {
    EmbedInput *inputs;
    Item *items;
    size_t count;
    json_int_t n_tokens;
    int32_t dimensions; /* of the vectors that are wanted */
    Text query;
    Job *job;
} TextList;

static void release(void *state) {
    TextList *b = state;
    qn_job_close(b->job);
    for (size_t i = 0; i < b->count; i++) {
        free(b->items[i].ids.data);
        free(b->items[i].values.data);
    }
    free(b->inputs);
    free(b->items);
    free(b);
}

static QuernStatus open_batch(TextList **batch, Request *r, const char *name, size_t count,
                              QuernError *err) {
    if (count > MAX_TEXTS)
        return FAIL(err, QUERN_ERR_ARGUMENT, "%s: has %zu items; the limit is %d", name, count,
                    MAX_TEXTS);
    TextList *b = r->state = *batch = calloc(1, sizeof(*b));
    if (!b) return FAIL_MEMORY(err);
    r->release = release;
    b->inputs = calloc(count + 1, sizeof(*b->inputs));
    b->items = calloc(count + 1, sizeof(*b->items));
    if (!b->inputs || !b->items) return FAIL_MEMORY(err);
    b->count = count;
    b->dimensions = server.info.width;
    return QUERN_OK;
}

static QuernStatus keep_result(TextList *b, const Event *event, size_t *n_kept, QuernError *err) {
    const Embedded *result = &event->embedded;
    const size_t count = (size_t)result->n_rows * result->width;
    if ((*n_kept += count) > MAX_NUMBERS)
        return FAIL(err, QUERN_ERR_ARGUMENT, "input: gives over %d numbers", MAX_NUMBERS);
    for (size_t i = 0; i < count; i++)
        if (!isfinite(result->values[i]))
            return FAIL(err, QUERN_ERR_IO, "the model: gives values that are not finite");
    Item *item = &b->items[event->index];
    item->index = event->index;
    b->n_tokens += result->n_tokens;
    for (size_t at = 0; at < count; at += result->width) {
        float *row = buffer_room(&item->values, result->width * sizeof(float));
        if (!row) return FAIL_MEMORY(err);
        memcpy(row, result->values + at, result->width * sizeof(float));
        qn_shorten_vector(&server.embedding, row, result->width, b->dimensions,
                          server.unit_vectors);
        item->values.size += b->dimensions * sizeof(float);
    }
    return QUERN_OK;
}

/* An encoder that turns text to lower case by itself tokenizes another text than this. */
static QuernStatus check_text(const char *name, Text text, QuernError *err) {
    if (flags.scheduler.truncate || server.lowercases) return QUERN_OK;
    IdField field = {name, flags.scheduler.literal ? 0 : QUERN_PARSE_SPECIAL,
                     .limit = server.info.max_tokens};
    return check_text_length(&field, text, 0, err);
}

static QuernStatus run_batch(TextList *b, Request *r, QuernError *err) {
    if (!b->count) return QUERN_OK;
    TRY(check_text("query", b->query, err));
    for (size_t i = 0; i < b->count; i++) {
        char name[32];
        snprintf(name, sizeof(name), "input %zu", i);
        TRY(check_text(name, b->inputs[i].text, err));
    }
    TRY(scheduled(r, qn_submit_texts(server.scheduler, &b->job, b->inputs, b->count, err)));
    for (size_t n_kept = 0;;) {
        Event event;
        Waited waited;
        TRY(await_event(r, b->job, INFINITY, &event, &waited, err));
        if (waited == WAITED_ALL) return QUERN_OK;
        TRY(keep_result(b, &event, &n_kept, err));
        /* The job has a copy. */
        TRY(qn_account_charge(&r->account, 2 * b->items[event.index].values.size, err));
    }
}

static json_t *list_reply(const TextList *b, const char *name, json_t *list) {
    return json_pack("{ss so so s{sI sI}}", "object", "list", "model", json_text(server.name), name,
                     list, "usage", "prompt_tokens", b->n_tokens, "total_tokens", b->n_tokens);
}

/* Embeddings */

static void check_vectors(Fields *f, int32_t *dimensions) {
    refuse_media(f);
    *dimensions = server.info.width;
    if (get_int(f, "dimensions", 1, INT32_MAX, dimensions) && !f->status &&
        *dimensions != server.info.width)
        f->status = qn_check_dimensions(&server.embedding, server.info.width, *dimensions, f->err);
    int32_t value;
    const int32_t norm = server.unit_vectors ? 2 : -1;
    if (get_int(f, "embd_normalize", -1, INT32_MAX, &value) && value != norm)
        field_fails(f, "embd_normalize", "the server was started with %d", norm);
}

static QuernStatus embed(TextList **batch, Request *r, QuernError *err) {
    if (!server.info.encoder)
        return REFUSE(r, 501, err, "%s: needs an encoder, or a server started with --embeddings",
                      r->route->path);
    Fields f = {.json = r->json, .err = err};
    const char *name = get_any(&f, "content") && !get_any(&f, "input") ? "content" : "input";
    field_is_needed(&f, name);
    int32_t dimensions;
    check_vectors(&f, &dimensions);
    TRY(f.status);

    const json_t *inputs = get_any(&f, name);
    const bool listed = is_prompt_list(inputs);
    TRY(open_batch(batch, r, name, listed ? json_array_size(inputs) : 1, err));
    TextList *b = *batch;
    b->dimensions = dimensions;
    for (size_t i = 0; i < b->count; i++) {
        const json_t *input = listed ? json_array_get(inputs, i) : inputs;
        Buffer *ids = &b->items[i].ids;
        if (json_is_string(input)) {
            b->inputs[i].text = text_of_json(input);
            continue;
        }
        IdField field = {name, QUERN_ADD_SPECIAL | QUERN_PARSE_SPECIAL,
                         .limit =
                             flags.scheduler.truncate ? SIZE_MAX : (size_t)server.info.max_tokens};
        TRY(read_ids(ids, input, &field, err));
        if (!ids->size) return FAIL(err, QUERN_ERR_ARGUMENT, "%s: a list is empty", name);
        b->inputs[i].ids = (const int32_t *)ids->data;
        b->inputs[i].n_ids = BUFFER_COUNT(*ids, int32_t);
    }
    return run_batch(b, r, err);
}

static json_t *describe_row(const TextList *b, const Item *item, size_t row) {
    const float *values = (const float *)item->values.data + row * b->dimensions;
    json_t *list = json_array();
    for (int i = 0; i < b->dimensions; i++) list_add(&list, json_real(values[i]));
    return list;
}

static json_t *base64(Buffer bytes) {
    static const char digits[] = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
    Buffer text = {0};
    for (size_t at = 0; at < bytes.size; at += 3) {
        const size_t n = MIN(bytes.size - at, 3);
        uint32_t group = 0;
        for (size_t i = 0; i < n; i++) group |= bytes.data[at + i] << (16 - 8 * i);
        for (size_t i = 0; i < 4; i++)
            buffer_add(&text, i <= n ? &digits[group >> (18 - 6 * i) & 63] : "=", 1);
    }
    json_t *string = text.failed ? NULL : json_stringn((const char *)text.data, text.size);
    free(text.data);
    return string;
}

QuernStatus post_embedding(Request *r, QuernError *err) {
    TextList *b;
    TRY(embed(&b, r, err));
    json_t *list = json_array();
    for (size_t i = 0; i < b->count; i++) {
        json_t *rows = json_array();
        for (size_t row = 0; row < BUFFER_COUNT(b->items[i].values, float) / b->dimensions; row++)
            list_add(&rows, frozen(describe_row(b, &b->items[i], row)));
        list_add(&list, json_pack("{sI so}", "index", (json_int_t)i, "embedding", rows));
    }
    return reply_json(r, list, err);
}

QuernStatus post_openai_embedding(Request *r, QuernError *err) {
    Fields f = {.json = r->json, .err = err};
    int32_t packed = false;
    get_choice(&f, "encoding_format", CHOICES("float", "base64"), &packed);
    TRY(f.status);
    if (server.info.encoder && server.info.pooling == POOLING_NONE)
        return FAIL(err, QUERN_ERR_ARGUMENT, "%s: the model does not pool; use /embeddings",
                    r->route->path);
    TextList *b;
    TRY(embed(&b, r, err));
    json_t *list = json_array();
    for (size_t i = 0; i < b->count; i++) {
        json_t *vector = packed ? base64(b->items[i].values) : describe_row(b, &b->items[i], 0);
        list_add(&list, frozen(json_pack("{ss sI so}", "object", "embedding", "index",
                                         (json_int_t)i, "embedding", vector)));
    }
    return reply_json(r, list_reply(b, "data", list), err);
}

/* Reranking */

static float score(const Item *item) {
    return *(const float *)item->values.data;
}

static int by_score(const void *left, const void *right) {
    const Item *a = left, *b = right;
    if (score(a) != score(b)) return score(a) < score(b) ? 1 : -1;
    return a->index < b->index ? -1 : 1;
}

static QuernStatus read_documents(TextList *b, const json_t *list, const char *name,
                                  QuernError *err) {
    for (size_t i = 0; i < b->count; i++) {
        const json_t *document = json_array_get(list, i);
        Fields f = {.json = document, .err = err};
        refuse_media(&f);
        TRY(f.status);
        if (json_is_object(document)) document = json_object_get(document, "text");
        if (!json_is_string(document))
            return FAIL(err, QUERN_ERR_ARGUMENT, "%s: item %zu must be a string", name, i);
        b->inputs[i] = (EmbedInput){.query = &b->query, .text = text_of_json(document)};
    }
    return QUERN_OK;
}

/* Jina's form has `documents`. That of Text Embeddings Inference has `texts`, and a bare list. */
static json_t *describe_ranking(TextList *b, size_t count, bool jina, bool with_text) {
    qsort(b->items, b->count, sizeof(*b->items), by_score);
    json_t *list = json_array();
    for (const Item *item = b->items; item < b->items + MIN(count, b->count); item++) {
        json_t *entry = json_pack("{sI sf}", "index", (json_int_t)item->index,
                                  jina ? "relevance_score" : "score", score(item));
        if (with_text) {
            const Text text = b->inputs[item->index].text;
            json_t *string = json_bytes(text.data, text.size);
            object_add(&entry, jina ? "document" : "text",
                       jina ? json_pack("{so}", "text", string) : string);
        }
        list_add(&list, entry);
    }
    return jina ? list_reply(b, "results", list) : list;
}

QuernStatus post_rerank(Request *r, QuernError *err) {
    if (!server.info.encoder || server.info.pooling != POOLING_RANK || server.info.width != 1)
        return REFUSE(r, 501, err, "%s: needs a reranker with one label%s", r->route->path,
                      server.info.encoder ? "" : ", and --reranking");
    Fields f = {.json = r->json, .err = err};
    const bool jina = get_any(&f, "documents") || !get_any(&f, "texts");
    const char *name = jina ? "documents" : "texts";
    Text query = {0};
    int32_t top = INT32_MAX;
    bool with_text = false;
    refuse_media(&f);
    field_is_needed(&f, "query");
    field_is_needed(&f, name);
    get_text(&f, "query", &query);
    const json_t *documents = get_typed(&f, name, JSON_ARRAY);
    get_int(&f, "top_n", 0, INT32_MAX, &top);
    get_flag(&f, jina ? "return_documents" : "return_text", &with_text);
    TRY(f.status);

    TextList *b;
    TRY(open_batch(&b, r, name, json_array_size(documents), err));
    b->query = query;
    TRY(read_documents(b, documents, name, err));
    TRY(run_batch(b, r, err));
    return reply_json(r, describe_ranking(b, top, jina, with_text), err);
}
