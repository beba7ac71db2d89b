#include "media.h"

#include <pthread.h>
#include <stdlib.h>

#include "memory.h"

void refuse_media(Fields *f) {
    static const char *const names[] = {"multimodal_data", "image_data", "image", "image_url"};
    for (size_t i = 0; i < COUNT(names); i++)
        if (asks_for_something(get_any(f, names[i])))
            field_fails(f, names[i],
                        "is not supported here: a picture goes in a chat's image_url part, or in "
                        "the multimodal_data of a completion's prompt");
}

/* Reading */

enum { NAME_SIZE = 48 };

size_t picture_rows(Pictures pictures) {
    return qn_picture_totals(server.info.layout, pictures).rows;
}

void free_pictures(Pictures pictures) {
    for (size_t i = 0; i < pictures.count; i++) free((char *)pictures.each[i].file.data);
    free((Picture *)pictures.each);
}

/* Their names lie after them, in the same block. */
static QuernStatus read_pictures(Pictures *pictures, Request *r, const char *field,
                                 const Text *urls, size_t count, QuernError *err) {
    if (!server.info.layout) {
        *err = server.no_pictures;
        qn_error_prefix(err, field);
        return err->status = QUERN_ERR_UNSUPPORTED;
    }
    TRY(qn_account_charge(&r->account, count * (sizeof(Picture) + NAME_SIZE), err));
    Picture *each = calloc(count, sizeof(Picture) + NAME_SIZE);
    if (!each) return FAIL_MEMORY(err);
    *pictures = (Pictures){each, count};
    for (size_t i = 0; i < count; i++) {
        char *name = (char *)(each + count) + i * NAME_SIZE;
        snprintf(name, NAME_SIZE, "%s: picture %zu", field, i + 1);
        Buffer file;
        const QuernStatus status = read_media(&file, urls[i], &r->account, err);
        each[i].file = text_at(file.data, file.size);
        if (status) qn_error_prefix(err, name);
        TRY(status);
        TRY(qn_picture_init(&each[i], each[i].file, name, &server.info.layout->tiling, err));
        const size_t id_bytes = picture_rows((Pictures){&each[i], 1}) * sizeof(int32_t);
        TRY(qn_account_charge(&r->account, id_bytes + each[i].plan.n_tiles * sizeof(TileSpan),
                              err));
    }
    return QUERN_OK;
}

QuernStatus read_chat_pictures(Pictures *pictures, Request *r, const json_t *messages,
                               QuernError *err) {
    const size_t count = qn_chat_pictures(messages, NULL);
    if (!count) return QUERN_OK;
    if (count > MAX_PICTURES)
        return FAIL(err, QUERN_ERR_ARGUMENT, "messages: has %zu pictures; the limit is %d", count,
                    MAX_PICTURES);
    const json_t *parts[MAX_PICTURES];
    Text urls[MAX_PICTURES];
    qn_chat_pictures(messages, parts);
    for (size_t i = 0; i < count; i++) urls[i] = qn_chat_picture_url(parts[i]);
    return read_pictures(pictures, r, "messages", urls, count, err);
}

QuernStatus read_listed_pictures(Pictures *pictures, Request *r, const json_t *holder,
                                 QuernError *err) {
    Fields f = {.json = holder, .err = err};
    size_t count;
    Text *urls = get_texts(&f, "multimodal_data", MAX_PICTURES, &count);
    if (!f.status && count)
        f.status = read_pictures(pictures, r, "multimodal_data", urls, count, err);
    free(urls);
    return f.status;
}

/* Checking. A conversation sends its pictures again with each turn, and a photo takes longer to
 * decode than its cached prompt to answer. So the latest that were sound are remembered. */

typedef struct SoundPicture {
    uint8_t digest[PICTURE_DIGEST_SIZE];
    int32_t key;
} SoundPicture;

static struct {
    pthread_mutex_t lock;
    SoundPicture ring[MAX_PICTURES];
    size_t n_added;
} sound = {.lock = PTHREAD_MUTEX_INITIALIZER};

static bool is_known(const SoundPicture *picture) {
    bool found = false;
    pthread_mutex_lock(&sound.lock);
    for (size_t i = 0; i < MIN(sound.n_added, COUNT(sound.ring)); i++)
        found |= sound.ring[i].key == picture->key &&
                 !memcmp(sound.ring[i].digest, picture->digest, sizeof(picture->digest));
    pthread_mutex_unlock(&sound.lock);
    return found;
}

static void remember(const SoundPicture *picture) {
    pthread_mutex_lock(&sound.lock);
    sound.ring[sound.n_added++ % COUNT(sound.ring)] = *picture;
    pthread_mutex_unlock(&sound.lock);
}

/* It charges what the engine will, so that a picture that can never fit is refused here. */
static QuernStatus decode(const Picture *picture, Request *r, QuernError *err) {
    const size_t size = qn_encoding_bytes(server.scheduler, picture);
    TRY(check_wanted(r, err));
    TRY(qn_account_charge(&r->account, size, err));
    const QuernStatus status = qn_picture_check(picture->file, picture->name, err);
    qn_account_refund(&r->account, size);
    return status;
}

QuernStatus check_pictures(Pictures pictures, Request *r, bool cold, QuernError *err) {
    for (size_t i = 0; i < pictures.count; i++) {
        SoundPicture entry = {.key = r->key};
        memcpy(entry.digest, pictures.each[i].digest, sizeof(entry.digest));
        if (!cold && is_known(&entry)) continue;
        memory_begin_decoding(r);
        const QuernStatus status = decode(&pictures.each[i], r, err);
        memory_end_decoding();
        TRY(status);
        if (!cold) remember(&entry);
    }
    return QUERN_OK;
}

/* Markers */

/* Some templates write a picture's first and last tokens themselves. A marker stands for those too.
 */
static void drop_brackets(ChatPrompt *prompt, Text open, Text close) {
    const Text marker = TEXT(MEDIA_MARKER);
    size_t kept = 0;
    for (size_t at = 0; at < prompt->size;) {
        const Text rest = {prompt->text + at, prompt->size - at};
        const bool is_bracketed =
            text_starts(rest, marker) && text_ends((Text){prompt->text, kept}, open) &&
            text_starts((Text){rest.data + marker.size, rest.size - marker.size}, close);
        if (!is_bracketed) {
            prompt->text[kept++] = prompt->text[at++];
            continue;
        }
        memcpy(prompt->text + kept - open.size, marker.data, marker.size);
        kept += marker.size - open.size;
        at += marker.size + close.size;
    }
    prompt->text[prompt->size = kept] = 0;
}

QuernStatus render_with_markers(ChatRequest request, size_t n_pictures, ChatPrompt *prompt,
                                QuernError *err) {
    const PictureLayout *layout = server.info.layout;
    Text markers[MAX_PICTURES];
    for (size_t i = 0; i < n_pictures; i++) markers[i] = TEXT(MEDIA_MARKER);
    const PictureFrames frames = {
        .placeholder = token_piece(layout->anchor_id), .each = markers, .count = n_pictures};
    request.pictures = &frames;
    TRY(qn_chat_prompt(server.chat, &request, prompt, err));
    drop_brackets(prompt, token_piece(layout->open_id), token_piece(layout->close_id));
    return QUERN_OK;
}
