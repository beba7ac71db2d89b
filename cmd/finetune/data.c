#include "data.h"

#include <fnmatch.h>
#include <stdlib.h>
#include <utf8proc.h>

#include "cli/json_out.h"
#include "tokenizer/encode.h"
#include "tokenizer/fields.h"

/* Tokens */

size_t shared_start(Ids a, Ids b) {
    size_t n = 0;
    while (n < a.count && n < b.count && id_of(a.at[n]) == id_of(b.at[n])) n++;
    return n;
}

void append_ids(Buffer *tokens, Ids ids, size_t first, int32_t mark) {
    for (size_t i = first; i < ids.count; i++)
        buffer_add(tokens, &(int32_t){ids.at[i] | mark}, sizeof(int32_t));
}

QuernStatus append_sequel(Buffer *tokens, const QuernVocab *vocab, Text text, unsigned flags,
                          QuernError *err) {
    Encoder *encoder;
    Encoded result;
    if (!text.size) return QUERN_OK;
    TRY(qn_encoder_new(&encoder, vocab, NULL, flags, err));
    const QuernStatus status =
        qn_encode(encoder, (Chunk){.text = text, .last = true}, &result, err);
    if (!status) append_ids(tokens, (Ids){result.ids, result.count}, 0, IS_TARGET);
    qn_encoder_free(encoder);
    return status;
}

static unsigned parse_flags(const DataReader *r) {
    return r->parses_special ? QUERN_PARSE_SPECIAL : 0;
}

/* What the model expects before any text, such as BOS. */
static Ids opening_of(const DataReader *r) {
    Ids opening;
    opening.at = qn_vocab_affix(r->vocab, false, &opening.count);
    return opening;
}

/* Fills an empty buffer as quern-generate reads a prompt, but with nothing after the text. */
static QuernStatus tokenize(const DataReader *r, Text text, Buffer *tokens, QuernError *err) {
    int32_t *ids;
    size_t count, n_closing;
    TRY(quern_tokenize(r->vocab, text.data, text.size, QUERN_ADD_SPECIAL | parse_flags(r), &ids,
                       &count, err));
    qn_vocab_affix(r->vocab, true, &n_closing);
    *tokens = (Buffer){.data = (uint8_t *)ids,
                       .size = (count - n_closing) * sizeof(*ids),
                       .capacity = count * sizeof(*ids)};
    return QUERN_OK;
}

/* The loss falls on all but the opening, which a text that was laid out beforehand may spell. */
static QuernStatus tokenize_whole(const DataReader *r, Text text, Buffer *tokens, QuernError *err) {
    TRY(tokenize(r, text, tokens, err));
    const Ids opening = opening_of(r);
    const size_t n = opening.count, count = ids_in(tokens).count;
    int32_t *ids = (int32_t *)tokens->data;
    if (n && shared_start(opening, (Ids){ids + n, count - n}) == n) {
        tokens->size -= n * sizeof(*ids);
        memmove(ids, ids + n, tokens->size);
    }
    for (size_t i = n; i < ids_in(tokens).count; i++) ids[i] |= IS_TARGET;
    return QUERN_OK;
}

static QuernStatus check_ids(const DataReader *r, Ids ids, QuernError *err) {
    for (size_t i = 0; i < ids.count; i++)
        if (id_of(ids.at[i]) >= r->vocab_size)
            return BAD_DATA(err, "has token %d, and the model has only %d", id_of(ids.at[i]),
                            r->vocab_size);
    return QUERN_OK;
}

static QuernStatus add_windows(const DataReader *r, Dataset *data, Ids ids, int32_t rows,
                               TrainText origin, QuernError *err) {
    const size_t n_opening = MIN(shared_start(opening_of(r), ids), (size_t)rows);
    return qn_dataset_add_windows(data, ids.at, ids.count, n_opening, rows, origin, err);
}

/* The kinds of example. Each adds its texts to `texts`, whatever their length. */

/* Without an end token the model would not learn to stop. */
static QuernStatus add_ended(const DataReader *r, Dataset *texts, Buffer *tokens, QuernError *err) {
    const int32_t end = qn_vocab_eos(r->vocab);
    const Ids ids = ids_in(tokens);
    if (end >= 0 && ids.at && ids.count &&
        !quern_token_ends_text(r->vocab, id_of(ids.at[ids.count - 1])))
        append_ids(tokens, (Ids){&end, 1}, 0, IS_TARGET);
    if (tokens->failed) return FAIL_MEMORY(err);
    return qn_dataset_add(texts, ids_in(tokens).at, ids_in(tokens).count, (TrainText){0}, err);
}

static QuernStatus check_string(const json_t *value, const char *name, QuernError *err) {
    if (!json_is_string(value)) return BAD_DATA(err, "%s: must be a string", name);
    if (json_string_length(value)) return QUERN_OK;
    return BAD_DATA(err, "%s: is empty, so there is nothing to learn", name);
}

static QuernStatus read_text(const DataReader *r, Dataset *texts, const json_t *text,
                             QuernError *err) {
    Buffer tokens = {0};
    TRY(check_string(text, "text", err));
    QuernStatus status = tokenize_whole(r, json_as_text(text), &tokens, err);
    if (!status) status = add_ended(r, texts, &tokens, err);
    free(tokens.data);
    return status;
}

/* The prompt keeps the ids that it has alone, even where a token could span the two. */
static QuernStatus tokenize_pair(const DataReader *r, Text prompt, Text completion, Buffer *tokens,
                                 QuernError *err) {
    Buffer both = {0}, joint = {0};
    TRY(tokenize(r, prompt, tokens, err));
    buffer_add(&both, prompt.data, prompt.size);
    buffer_add(&both, completion.data, completion.size);
    QuernStatus status =
        both.failed ? FAIL_MEMORY(err) : tokenize(r, text_at(both.data, both.size), &joint, err);
    const size_t n_prompt = ids_in(tokens).count;
    if (shared_start(ids_in(tokens), ids_in(&joint)) == n_prompt)
        append_ids(tokens, ids_in(&joint), n_prompt, IS_TARGET);
    else if (!status)
        status = append_sequel(tokens, r->vocab, completion, parse_flags(r), err);
    free(both.data);
    free(joint.data);
    return status;
}

static void add_messages(json_t **messages, const char *role, json_t *given) {
    if (json_is_string(given))
        list_add(messages, json_pack("{ss sO}", "role", role, "content", given));
    for (size_t i = 0; i < json_array_size(given); i++)
        list_add(messages, json_incref(json_array_get(given, i)));
}

/* Either may be a list of messages, as TRL has it. */
static QuernStatus read_pair(DataReader *r, Dataset *texts, const json_t *line, QuernError *err) {
    json_t *prompt = json_object_get(line, "prompt");
    json_t *completion = json_object_get(line, "completion");
    if (!json_is_string(prompt) && !json_is_array(prompt))
        return BAD_DATA(err, "prompt: must be a string or a list of messages");
    if (!json_is_array(completion)) TRY(check_string(completion, "completion", err));
    if (!r->chats && json_is_string(prompt) && json_is_string(completion)) {
        if (json_string_length(json_object_get(line, "system")))
            return BAD_DATA(err, "system: only a conversation has one, so give --chat");
        Buffer tokens = {0};
        QuernStatus status =
            tokenize_pair(r, json_as_text(prompt), json_as_text(completion), &tokens, err);
        if (!status) status = add_ended(r, texts, &tokens, err);
        free(tokens.data);
        return status;
    }
    json_auto_t *messages = json_array();
    add_messages(&messages, "user", prompt);
    const size_t first_taught = json_array_size(messages);
    add_messages(&messages, "assistant", completion);
    if (!messages) return FAIL_MEMORY(err);
    return read_conversation(r, texts, line, messages, first_taught, err);
}

static bool has(const json_t *line, const char *field) {
    return !json_is_absent(json_object_get(line, field));
}

/* Published sets have other fields beside these, and some have the prompt beside the messages. */
static QuernStatus read_fields(DataReader *r, Dataset *texts, const json_t *line, QuernError *err) {
    if (has(line, "messages"))
        return read_conversation(r, texts, line, json_object_get(line, "messages"), 0, err);
    if (has(line, "prompt") && has(line, "completion")) return read_pair(r, texts, line, err);
    if (has(line, "text")) return read_text(r, texts, json_object_get(line, "text"), err);
    return BAD_DATA(err, "needs \"messages\", \"prompt\" and \"completion\", or \"text\"");
}

static QuernStatus read_json(DataReader *r, Dataset *texts, Text line, QuernError *err) {
    enum { MAX_VALUES = 1 << 20, MAX_DEPTH = 512 };
    if (line.size > MAX_LINE_BYTES)
        return BAD_DATA(err, "is longer than the limit of %d bytes", MAX_LINE_BYTES);
    TRY(qn_json_check_shape(line, MAX_VALUES, MAX_DEPTH, "JSON", err));
    json_error_t error;
    json_auto_t *json = json_loadb(
        line.data, line.size, JSON_DECODE_ANY | JSON_ALLOW_NUL | JSON_REJECT_DUPLICATES, &error);
    if (json_is_object(json)) return read_fields(r, texts, json, err);
    if (json_ran_out()) return FAIL_MEMORY(err);
    if (json)
        qn_error_set(err, QUERN_ERR_FORMAT, "not an object, such as {\"text\": \"A quern is\"}");
    else
        qn_error_set(err, QUERN_ERR_FORMAT, "column %d: invalid JSON: %s", error.column,
                     error.text);
    qn_error_hint(err, "each example is an object on one line, as jq -c writes it; "
                       "--format text takes the file as plain text");
    return QUERN_ERR_FORMAT;
}

/* Examples that are too long */

static void note_overlong(DataTally *tally, size_t line, size_t length) {
    tally->longest = MAX(tally->longest, length);
    if (tally->n_overlong++) return;
    tally->first_overlong = line;
    tally->its_length = length;
}

static QuernStatus add_fitted(DataReader *r, Dataset *data, const Dataset *texts, TrainText origin,
                              QuernError *err) {
    const Ids all = ids_in(&texts->tokens);
    const size_t limit = r->max_length, n_before = count_texts(data);
    const size_t longest = (size_t)qn_dataset_totals(texts, false).longest + 1;
    if (!count_texts(texts)) return BAD_DATA(err, "has no token to learn");
    TRY(check_ids(r, all, err));
    if (longest > limit) note_overlong(&r->tally, origin.line, longest);
    if (longest > limit && r->overlong <= OVERLONG_SKIP) return QUERN_OK;

    origin.group = qn_group_of(all.at, all.count);
    for (size_t i = 0; i < count_texts(texts); i++) {
        const Ids ids = {tokens_of(texts, text_number(texts, i)), text_number(texts, i)->length};
        if (r->overlong == OVERLONG_SPLIT)
            TRY(add_windows(r, data, ids, r->max_length - 1, origin, err));
        else
            TRY(qn_dataset_add(data, ids.at, MIN(ids.count, limit), origin, err));
    }
    if (count_texts(data) > n_before) return QUERN_OK;
    qn_error_set(err, QUERN_ERR_FORMAT, "has nothing to learn in its first %zu tokens", limit);
    qn_error_hint(err, "raise -c, or give --overlong skip");
    return QUERN_ERR_FORMAT;
}

static QuernStatus refuse_overlong(const DataReader *r, QuernError *err) {
    const DataTally *t = &r->tally;
    char others[80] = "", raise[48] = "";
    if (t->n_overlong > 1)
        snprintf(others, sizeof(others), "; %zu lines are too long, with up to %zu", t->n_overlong,
                 t->longest);
    if (t->longest <= MAX_EXAMPLE_TOKENS) snprintf(raise, sizeof(raise), "-c %zu, or ", t->longest);
    qn_error_set(err, QUERN_ERR_FULL, "line %zu: its %zu tokens exceed the context of %d%s",
                 t->first_overlong, t->its_length, r->max_length, others);
    qn_error_hint(err, "give %s--overlong with skip, truncate or split", raise);
    return QUERN_ERR_FULL;
}

/* Files */

static Text without_indent(Text text) {
    size_t n = 0;
    while (n < text.size && text.data[n] && strchr(" \t\r\n", text.data[n])) n++;
    return (Text){text.data + n, text.size - n};
}

/* Takes a line that ends with LF, CRLF or CR. Files that were joined have a mark on a later one. */
static Text take_line(Text *rest) {
    size_t size = 0;
    while (size < rest->size && rest->data[size] != '\n' && rest->data[size] != '\r') size++;
    const Text line = {rest->data, size}, end = {rest->data + size, rest->size - size};
    size += text_starts(end, TEXT("\r\n")) ? 2 : MIN(end.size, 1);
    *rest = (Text){rest->data + size, rest->size - size};
    return without_bom(line);
}

static QuernStatus read_lines(DataReader *r, Dataset *data, Text rest, TrainText origin,
                              QuernError *err) {
    while (rest.size) {
        const Text line = take_line(&rest);
        origin.line++;
        if (!without_indent(line).size) continue;
        Dataset texts = {0};
        QuernStatus status = read_json(r, &texts, line, err);
        if (!status) status = add_fitted(r, data, &texts, origin, err);
        qn_dataset_free(&texts);
        if (!status) continue;
        char place[32];
        snprintf(place, sizeof(place), "line %u", origin.line);
        qn_error_prefix(err, place);
        return status;
    }
    return r->tally.n_overlong && r->overlong == OVERLONG_REFUSE ? refuse_overlong(r, err)
                                                                 : QUERN_OK;
}

/* Ends each line with LF, since the model would learn to write CR, and checks that it is text. */
static QuernStatus clean_text(char *text, size_t *size, QuernError *err) {
    size_t kept = 0, line = 1;
    for (size_t at = 0; at < *size;) {
        int32_t c;
        const utf8proc_ssize_t n =
            utf8proc_iterate((const uint8_t *)text + at, (utf8proc_ssize_t)(*size - at), &c);
        if (n < 0 || !c) {
            qn_error_set(err, QUERN_ERR_FORMAT, "line %zu: is not UTF-8 text", line);
            qn_error_hint(err, "save it as UTF-8");
            return QUERN_ERR_FORMAT;
        }
        if (text_starts((Text){text + at, *size - at}, TEXT("\r\n"))) at++;
        if (c == '\r') text[at] = '\n';
        line += text[at] == '\n';
        for (utf8proc_ssize_t i = 0; i < n; i++) text[kept++] = text[at++];
    }
    *size = kept;
    return QUERN_OK;
}

static QuernStatus read_plain(const DataReader *r, Dataset *data, char *text, size_t size,
                              TrainText origin, QuernError *err) {
    Buffer tokens = {0};
    TRY(clean_text(text, &size, err));
    if (!without_indent((Text){text, size}).size) return QUERN_OK;
    QuernStatus status = tokenize_whole(r, (Text){text, size}, &tokens, err);
    if (!status) status = check_ids(r, ids_in(&tokens), err);
    if (!status) status = add_windows(r, data, ids_in(&tokens), r->window, origin, err);
    free(tokens.data);
    return status;
}

static bool has_extension(const char *name, const char *extension) {
    char plain[16], zipped[16];
    snprintf(plain, sizeof(plain), "*.%s", extension);
    snprintf(zipped, sizeof(zipped), "*.%s.gz", extension);
    return !fnmatch(plain, name, FNM_CASEFOLD) || !fnmatch(zipped, name, FNM_CASEFOLD);
}

/* Whether the first character that is not blank is `first`, and the next one is among `next`. */
static bool opens_with(Text text, char first, const char *next) {
    text = without_indent(text);
    if (!text.size || text.data[0] != first) return false;
    text = without_indent((Text){text.data + 1, text.size - 1});
    return text.size && text.data[0] && strchr(next, text.data[0]);
}

/* One bad line at the top must not turn a file of JSON into prose. */
static bool looks_like_json(const char *name, Text text) {
    if (has_extension(name, "jsonl") || has_extension(name, "ndjson") ||
        has_extension(name, "json") || opens_with(text, '[', "{\""))
        return true;
    for (int line = 0; line < 3; line++, take_line(&text))
        if (opens_with(text, '{', "\"'}")) return true;
    return false;
}

static QuernStatus read_file(DataReader *r, Dataset *data, TrainText origin, const char *name,
                             char *contents, size_t size, QuernError *err) {
    const Text text = {contents, size};
    if (r->format == FORMAT_AUTO && (has_extension(name, "csv") || has_extension(name, "tsv") ||
                                     text_starts(text, TEXT("PAR1")))) {
        qn_error_set(err, QUERN_ERR_FORMAT, "is a table, not plain text or JSON lines");
        qn_error_hint(err, "export it as JSON lines; --format text takes it as plain text");
        return QUERN_ERR_FORMAT;
    }
    r->tally.is_plain =
        r->format == FORMAT_AUTO ? !looks_like_json(name, text) : r->format == FORMAT_TEXT;
    if (r->tally.is_plain) return read_plain(r, data, contents, size, origin, err);
    if (!opens_with(text, '[', "{\"]")) return read_lines(r, data, text, origin, err);
    qn_error_set(err, QUERN_ERR_FORMAT, "starts with a JSON array, where JSON lines have objects");
    qn_error_hint(err, "jq -c '.[]' makes lines of an array of examples");
    return QUERN_ERR_FORMAT;
}

QuernStatus read_examples(DataReader *r, Dataset *data, bool held_out, const char *name,
                          char *contents, size_t size, QuernError *err) {
    const size_t n_before = count_texts(data);
    r->tally = (DataTally){0};
    QuernStatus status =
        read_file(r, data, (TrainText){.is_held_out = held_out}, name, contents, size, err);
    if (!status && count_texts(data) == n_before)
        status = r->tally.n_overlong ? refuse_overlong(r, err)
                                     : BAD_DATA(err, "has nothing to learn from");
    if (status) qn_error_prefix(err, name);
    return status;
}
