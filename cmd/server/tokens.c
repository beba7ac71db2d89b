/* Ids in requests and replies. */
#include <stdlib.h>

#include "format/json.h"
#include "media.h"
#include "tokenizer/length.h"

bool is_prompt_list(const json_t *value) {
    for (size_t i = 0; i < json_array_size(value); i++)
        if (json_is_number(json_array_get(value, i))) return false;
    return json_array_size(value);
}

QuernStatus read_id(int32_t *id, const json_t *value, const char *name, QuernError *err) {
    /* An encoder has no logits to count, and a decoder's may go beyond its tokens. */
    const int32_t size = server.info.encoder ? qn_vocab_size(server.vocab) : server.info.vocab_size;
    int64_t number;
    if (!qn_json_int(value, &number))
        return FAIL(err, QUERN_ERR_ARGUMENT, "%s: holds something that is not a token id", name);
    if (number < 0 || number >= size)
        return FAIL(err, QUERN_ERR_ARGUMENT, "%s: id %lld is outside the vocabulary of %d tokens",
                    name, (long long)number, size);
    *id = (int32_t)number;
    return QUERN_OK;
}

QuernStatus check_text_length(IdField *field, Text text, size_t n_before, QuernError *err) {
    size_t least;
    TRY(qn_least_tokens(server.vocab, text, field->token_flags, field->limit, &least, err));
    if (!least || n_before + least <= field->limit) return QUERN_OK;
    field->least = n_before + least;
    return FAIL(err, QUERN_ERR_FULL, "%s: its %zu or more tokens exceed the limit of %zu",
                field->name, field->least, field->limit);
}

static QuernStatus add_text(Buffer *ids, Text text, IdField *field, QuernError *err) {
    TRY(check_text_length(field, text, BUFFER_COUNT(*ids, int32_t), err));
    int32_t *found;
    size_t count;
    TRY(quern_tokenize(server.vocab, text.data, text.size, field->token_flags, &found, &count,
                       err));
    buffer_add(ids, found, count * sizeof(*found));
    free(found);
    return ids->failed ? FAIL_MEMORY(err) : QUERN_OK;
}

QuernStatus read_ids(Buffer *ids, const json_t *prompt, IdField *field, QuernError *err) {
    const char *name = field->name;
    Fields f = {.json = prompt, .err = err};
    refuse_media(&f);
    TRY(f.status);
    if (json_is_object(prompt)) prompt = json_object_get(prompt, "prompt_string");
    if (json_is_string(prompt)) return add_text(ids, text_of_json(prompt), field, err);
    if (!json_is_array(prompt))
        return FAIL(err, QUERN_ERR_ARGUMENT, "%s: must be a string, or a list of ids and strings",
                    name);
    for (size_t i = 0; i < json_array_size(prompt); i++, field->token_flags &= ~QUERN_ADD_SPECIAL) {
        const json_t *part = json_array_get(prompt, i);
        int32_t id;
        if (json_is_string(part)) {
            TRY(add_text(ids, text_of_json(part), field, err));
            continue;
        }
        TRY(read_id(&id, part, name, err));
        buffer_add(ids, &id, sizeof(id));
    }
    return ids->failed ? FAIL_MEMORY(err) : QUERN_OK;
}

Text token_piece(int32_t id) {
    return id < qn_vocab_size(server.vocab) ? qn_token_piece(server.vocab, id) : TEXT("");
}

json_t *detokenized(const int32_t *ids, size_t n_ids) {
    Buffer text = {0};
    for (size_t i = 0, previous = n_ids; i < n_ids; i++) {
        if (ids[i] >= qn_vocab_size(server.vocab)) continue;
        const Text piece =
            qn_decode_token(server.vocab, previous < n_ids ? ids[previous] : NO_TOKEN, ids[i]);
        buffer_add(&text, piece.data, piece.size);
        previous = i;
    }
    json_t *string = text.failed ? NULL : json_bytes((const char *)text.data, text.size);
    free(text.data);
    return string;
}

json_t *id_list(const int32_t *ids, size_t n_ids) {
    json_t *list = json_array();
    for (size_t i = 0; i < n_ids; i++) list_add(&list, json_integer(ids[i]));
    return list;
}

json_t *byte_list(Text text) {
    json_t *list = json_array();
    for (size_t i = 0; i < text.size; i++) list_add(&list, json_integer((uint8_t)text.data[i]));
    return list;
}

/* A piece that is not whole characters is a list of its bytes. */
static json_t *piece_list(const int32_t *ids, size_t n_ids) {
    json_t *list = json_array();
    for (size_t i = 0; i < n_ids; i++) {
        const Text piece = token_piece(ids[i]);
        json_t *string = json_stringn(piece.data, piece.size);
        if (!string) string = byte_list(piece);
        list_add(&list, frozen(json_pack("{si so}", "id", ids[i], "piece", string)));
    }
    return list;
}

QuernStatus post_tokenize(Request *r, QuernError *err) {
    Fields f = {.json = r->json, .err = err};
    bool add_special = false, parse_special = true, with_pieces = false;
    get_flag(&f, "add_special", &add_special);
    get_flag(&f, "parse_special", &parse_special);
    get_flag(&f, "with_pieces", &with_pieces);
    refuse_media(&f);
    field_is_needed(&f, "content");
    TRY(f.status);

    Buffer ids = {0};
    IdField field = {"content",
                     add_special * QUERN_ADD_SPECIAL | parse_special * QUERN_PARSE_SPECIAL,
                     .limit = MAX_ITEMS};
    QuernStatus status = read_ids(&ids, get_any(&f, "content"), &field, err);
    const size_t count = BUFFER_COUNT(ids, int32_t);
    if (!status && count > MAX_ITEMS)
        status = FAIL(err, QUERN_ERR_ARGUMENT, "content: has %zu tokens; the limit is %d", count,
                      MAX_ITEMS);
    if (!status) {
        json_t *list = (with_pieces ? piece_list : id_list)((int32_t *)ids.data, count);
        status = reply_json(r, json_pack("{so}", "tokens", list), err);
    }
    free(ids.data);
    return status;
}

QuernStatus post_detokenize(Request *r, QuernError *err) {
    Fields f = {.json = r->json, .err = err};
    field_is_needed(&f, "tokens");
    const json_t *list = get_typed(&f, "tokens", JSON_ARRAY);
    TRY(f.status);
    const size_t count = json_array_size(list);
    int32_t *ids = calloc(count + 1, sizeof(*ids));
    QuernStatus status = ids ? QUERN_OK : FAIL_MEMORY(err);
    for (size_t i = 0; !status && i < count; i++)
        status = read_id(&ids[i], json_array_get(list, i), "tokens", err);
    if (!status) status = reply_json(r, json_pack("{so}", "content", detokenized(ids, count)), err);
    free(ids);
    return status;
}
