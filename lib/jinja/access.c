/* Looking inside values: lengths, elements, attributes and slices. */
#include "jinja/value.h"

size_t qn_tpl_count_chars(Run *r, String s) {
    size_t count = 0;
    spend(r, s.size / BYTES_DECODED);
    for (size_t at = 0; at < s.size; at += char_at(s, at).size) count++;
    return count;
}

/* Walks from the start, or for a negative index from the end. Returns whether it got there. */
static bool walk_to(Run *r, String s, int64_t index, size_t *offset) {
    const size_t from = index < 0 ? s.size : 0;
    size_t at = from;
    for (; index > 0 && at < s.size; index--) at += char_at(s, at).size;
    for (; index < 0 && at; index++) at -= char_before(s, at).size;
    spend(r, (MAX(at, from) - MIN(at, from)) / BYTES_DECODED);
    *offset = at;
    return !index;
}

size_t qn_tpl_offset(Run *r, String s, int64_t index) {
    size_t at;
    walk_to(r, s, index, &at);
    return at;
}

size_t qn_tpl_length(Run *r, Value v) {
    if (v.kind == V_UNDEFINED) return 0;
    if (v.kind == V_STRING) return qn_tpl_count_chars(r, *v.string);
    if (v.kind == V_DICT) return v.dict->count;
    if (!is_array(v) && v.kind != V_RANGE && v.kind != V_VIEW)
        qn_tpl_type_error(r, v, "something with a length");
    return v.list->count;
}

List qn_tpl_view(Run *r, const Dict *dict, int view) {
    static const char *const names[] = {"dict_keys", "dict_values", "dict_items"};
    List list = {.view = names[view]};
    for (size_t i = 0; i < dict->count; i++) {
        const Value both[] = {dict->pairs[i].key, dict->pairs[i].value};
        if (view == VIEW_ITEMS) {
            const List pair = {.values = qn_tpl_copy(r, both, sizeof(both)), .count = 2};
            qn_tpl_push(r, &list, list_value(r, V_TUPLE, pair));
        } else {
            qn_tpl_push(r, &list, both[view]);
        }
    }
    return list;
}

static Value char_value(Run *r, String s, size_t at) {
    return string_value(r, substring(s, at, at + char_at(s, at).size));
}

List qn_tpl_items(Run *r, Value v) {
    List list = {0};
    switch (v.kind) {
    case V_UNDEFINED: return list;
    case V_DICT: return qn_tpl_view(r, v.dict, VIEW_KEYS);
    case V_STRING:
        for (size_t at = 0; at < v.string->size; at += char_at(*v.string, at).size)
            qn_tpl_push(r, &list, char_value(r, *v.string, at));
        return list;
    case V_LIST:
    case V_TUPLE:
    case V_RANGE:
    case V_VIEW:
    case V_GENERATOR:
        list = *v.list;
        list.capacity = 0;
        if (v.kind == V_GENERATOR) v.list->count = 0;
        return list;
    default: qn_tpl_type_error(r, v, "something to loop over");
    }
}

static uint64_t count_steps(int64_t start, int64_t stop, int64_t step) {
    if (step > 0) return start < stop ? ((uint64_t)stop - start - 1) / step + 1 : 0;
    return start > stop ? ((uint64_t)start - stop - 1) / -(uint64_t)step + 1 : 0;
}

Value qn_tpl_range(Run *r, int64_t start, int64_t stop, int64_t step) {
    enum { SANDBOX_MAX_RANGE = 100000 };
    int64_t span;
    if (!step) RAISE(r, "the step of a range is zero");
    const uint64_t count = count_steps(start, stop, step);
    if (count > SANDBOX_MAX_RANGE) PAST_LIMIT(r, "%d numbers in a range", SANDBOX_MAX_RANGE);
    if (__builtin_sub_overflow(stop, start, &span)) UNSUPPORTED(r, "integers of over 64 bits");
    const List range = {.count = count, .start = start, .stop = stop, .step = step};
    return list_value(r, V_RANGE, range);
}

static Value not_found(Value key) {
    return (Value){.kind = V_UNDEFINED, .string = key.kind == V_STRING ? key.string : NULL};
}

static Value entry(Run *r, const Dict *dict, Value key) {
    const Value *found = qn_tpl_find(r, dict, key);
    return found ? *found : not_found(key);
}

/* For a.b Jinja tries Python's attribute and then the item, and for a['b'] the other way round. */
Value qn_tpl_attribute(Run *r, Value v, Value name) {
    Value method;
    if (v.kind == V_UNDEFINED) qn_tpl_type_error(r, v, "something with attributes");
    if (qn_tpl_method(r, v, name, &method)) return method;
    if (v.kind == V_LOOP) return qn_tpl_loop_field(r, v.loop, name);
    const bool is_private = text_starts(string_text(*name.string), TEXT("_"));
    if (v.kind == V_DICT || (v.kind == V_NAMESPACE && !is_private)) return entry(r, v.dict, name);
    return not_found(name);
}

Value qn_tpl_item(Run *r, Value v, Value key) {
    if (v.kind == V_UNDEFINED) qn_tpl_type_error(r, v, "something with items");
    const Value *found = v.kind == V_DICT ? qn_tpl_find(r, v.dict, key) : NULL;
    if (found) return *found;
    if (key.kind == V_STRING) return qn_tpl_attribute(r, v, key);
    if (!is_integer(key)) return UNDEFINED;
    if (is_array(v) || v.kind == V_RANGE) {
        const uint64_t i = (uint64_t)key.integer + (key.integer < 0 ? v.list->count : 0);
        return i < v.list->count ? list_at(v.list, i) : UNDEFINED;
    }
    size_t at;
    if (v.kind != V_STRING || !walk_to(r, *v.string, key.integer, &at) || at == v.string->size)
        return UNDEFINED;
    Value character = char_value(r, *v.string, at);
    character.markup = v.markup;
    return character;
}

static int64_t slice_end(Run *r, Value end, int64_t count, int64_t step, bool is_start) {
    const int64_t low = step < 0 ? -1 : 0, high = count + low;
    if (!is_given(end)) return is_start == (step > 0) ? low : high;
    const int64_t i = qn_tpl_integer(r, end, 0);
    return i < 0 ? MAX(i + count, low) : MIN(i, high);
}

static List slice_list(Run *r, List all, Value start, Value stop, int64_t step) {
    const int64_t first = slice_end(r, start, all.count, step, true);
    const size_t count = count_steps(first, slice_end(r, stop, all.count, step, false), step);
    if (all.values && step == 1) return (List){.values = all.values + first, .count = count};
    List part = {0};
    for (size_t i = 0; i < count; i++)
        qn_tpl_push(r, &part, list_at(&all, first + (int64_t)i * step));
    return part;
}

Value qn_tpl_slice(Run *r, Value v, Value start, Value stop, Value step) {
    if (!is_array(v) && v.kind != V_STRING && v.kind != V_RANGE)
        qn_tpl_type_error(r, v, "something to slice");
    const int64_t stride = is_given(step) ? qn_tpl_integer(r, step, 1) : 1;
    if (!stride) RAISE(r, "the step of a slice is zero");
    if (v.kind == V_STRING && stride == 1) {
        const String s = *v.string;
        const size_t from = is_given(start) ? qn_tpl_offset(r, s, qn_tpl_integer(r, start, 0)) : 0;
        const size_t to = is_given(stop) ? qn_tpl_offset(r, s, qn_tpl_integer(r, stop, 0)) : s.size;
        return string_like(r, substring(s, from, to), v);
    }
    const List part = slice_list(r, qn_tpl_items(r, v), start, stop, stride);
    if (v.kind != V_STRING) return list_value(r, v.kind == V_TUPLE ? V_TUPLE : V_LIST, part);
    String out = {0};
    for (size_t i = 0; i < part.count; i++) qn_tpl_add(r, &out, *part.values[i].string);
    return string_like(r, out, v);
}
