/* Where pictures go in a text. What they become there is the caller's business. */
#include <stdlib.h>

#include "chat/internal.h"

bool qn_chat_is_picture(const json_t *part) {
    return field_is(part, "type", "image_url") || field_is(part, "type", "image");
}

Text qn_chat_picture_url(const json_t *part) {
    const json_t *url = json_object_get(part, "image_url");
    if (json_is_string(url)) return json_as_text(url);
    return field_text(json_is_object(url) ? url : part, "url");
}

size_t qn_chat_pictures(const json_t *messages, const json_t **parts) {
    size_t count = 0;
    for (size_t i = 0; i < json_array_size(messages); i++) {
        const json_t *content = json_object_get(json_array_get(messages, i), "content");
        for (size_t j = 0; j < json_array_size(content); j++) {
            if (!qn_chat_is_picture(json_array_get(content, j))) continue;
            if (parts) parts[count] = json_array_get(content, j);
            count++;
        }
    }
    return count;
}

void qn_add_picture(Buffer *out, const PictureFrames *frames, size_t index) {
    buffer_add(out, frames->before.data, frames->before.size);
    buffer_add(out, frames->each[index].data, frames->each[index].size);
    buffer_add(out, frames->after.data, frames->after.size);
}

static bool is_the_templates(const uint8_t *origins, size_t at, size_t size) {
    for (size_t i = 0; origins && i < size; i++)
        if (origins[at + i] != FROM_TEMPLATE) return false;
    return true;
}

static void copy_stretch(Buffer *out, Buffer *out_origins, Text text, const uint8_t *origins,
                         size_t start, size_t end) {
    if (start == end) return;
    buffer_add(out, text.data + start, end - start);
    if (origins) buffer_add(out_origins, origins + start, end - start);
}

size_t qn_place_pictures(Buffer *out, Buffer *out_origins, Text text, const uint8_t *origins,
                         Text marker, const PictureFrames *frames) {
    const Text own = frames->placeholder;
    size_t count = 0, copied = 0;
    for (size_t at = 0; at < text.size; at++) {
        const Text rest = {text.data + at, text.size - at};
        const bool is_marker = *rest.data == *marker.data && text_starts(rest, marker);
        const bool is_own = *rest.data == *own.data && text_starts(rest, own) &&
                            is_the_templates(origins, at, own.size);
        if (!is_marker && !is_own) continue;
        const size_t index = count++;
        if (index >= frames->count) continue;

        copy_stretch(out, out_origins, text, origins, copied, at);
        if (is_marker)
            qn_add_picture(out, frames, index);
        else
            buffer_add(out, frames->each[index].data, frames->each[index].size);
        while (origins && out_origins->size < out->size && !out_origins->failed)
            buffer_add(out_origins, &(uint8_t){FROM_TEMPLATE}, 1);
        copied = at + (is_marker ? marker : own).size;
        at = copied - 1;
    }
    copy_stretch(out, out_origins, text, origins, copied, text.size);
    return count;
}

QuernStatus qn_chat_frame_pictures(Rendering *r, const PictureFrames *frames, QuernError *err) {
    Buffer text = {0}, origins = {0};
    const size_t count = qn_place_pictures(&text, &origins, (Text){r->text, r->size}, r->origins,
                                           TEXT(PICTURE_MARK), frames);
    const size_t size = text.size;
    buffer_add(&text, "", 1);
    buffer_add(&text, origins.data, origins.size);
    free(origins.data);
    free(r->text);
    *r = (Rendering){.text = (char *)text.data};
    if (text.failed || origins.failed) return FAIL_MEMORY(err);
    r->origins = text.data + size + 1;
    r->size = size;
    if (count == frames->count) return QUERN_OK;
    return FAIL(err, QUERN_ERR_ARGUMENT, "chat template: it shows %zu of the %zu pictures", count,
                frames->count);
}
