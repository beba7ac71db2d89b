/* Tools: checking them, the schema of a call, and reading the calls that a model writes. */
#include <stdio.h>
#include <stdlib.h>

#include "chat/internal.h"

/* Numbers are passed on as they were written, so reading them need only not fail. */
enum {
    READ_FLAGS = JSON_DECODE_ANY | JSON_DECODE_INT_AS_REAL | JSON_ALLOW_NUL | JSON_REJECT_DUPLICATES
};

const json_t *qn_tool_function(const json_t *tool) {
    const json_t *function = json_object_get(tool, "function");
    return function ? function : tool;
}

QuernStatus qn_tools_check(const json_t *tools, QuernError *err) {
    if (!json_is_absent(tools) && !json_is_array(tools))
        return FAIL(err, QUERN_ERR_ARGUMENT, "tools: should be a list");
    for (size_t i = 0; i < json_array_size(tools); i++) {
        const json_t *function = qn_tool_function(json_array_get(tools, i));
        const json_t *parameters = json_object_get(function, "parameters");
        const Text name = field_text(function, "name");
        if (!name.size || strlen(name.data) != name.size)
            return FAIL(err, QUERN_ERR_ARGUMENT, "tools[%zu]: should be a function with a name", i);
        if (!json_is_absent(parameters) && !json_is_object(parameters))
            return FAIL(err, QUERN_ERR_ARGUMENT, "tools[%zu]: its parameters should be a schema",
                        i);
    }
    return QUERN_OK;
}

static const json_t *find_function(const json_t *tools, Text name) {
    for (size_t i = 0; name.size && i < json_array_size(tools); i++) {
        const json_t *function = qn_tool_function(json_array_get(tools, i));
        if (text_equal(field_text(function, "name"), name)) return function;
    }
    return NULL;
}

static bool is_among(const char *word, const char *const *words) {
    while (*words && strcmp(word, *words) != 0) words++;
    return *words;
}

/* Makes a schema's references to itself work from `home`. Returns false if memory ran out. */
static bool move_references(json_t *schema, const char *home) {
    static const char *const literals[] = {"const", "enum", NULL};
    static const char *const tables[] = {"properties", "patternProperties", "$defs", "definitions",
                                         NULL};
    bool moved = true;
    const char *key, *name;
    json_t *value, *entry;
    for (size_t i = 0; i < json_array_size(schema); i++)
        moved &= move_references(json_array_get(schema, i), home);
    json_object_foreach(schema, key, value) {
        if (is_among(key, tables)) {
            json_object_foreach(value, name, entry) moved &= move_references(entry, home);
        } else if (!is_among(key, literals)) {
            moved &= move_references(value, home);
        }
    }
    const Text target = field_text(schema, "$ref");
    if (!text_starts(target, TEXT("#"))) return moved;
    json_t *new_target = json_sprintf("%s%s", home, target.data + 1);
    if (json_object_set_new(schema, "$ref", new_target)) return false;
    return moved;
}

static json_t *schema_of_call(const json_t *function, size_t place) {
    char home[80];
    snprintf(home, sizeof(home), "#/anyOf/%zu/properties/arguments", place);
    const json_t *given = json_object_get(function, "parameters");
    json_t *arguments = json_object_size(given)
                            ? json_deep_copy(given)
                            : json_pack("{s{} sb}", "properties", "additionalProperties", false);
    if (!move_references(arguments, home) ||
        (!json_object_get(arguments, "type") && !json_object_get(arguments, "$ref") &&
         json_object_set_new(arguments, "type", json_string("object")))) {
        json_decref(arguments);
        return NULL;
    }
    return json_pack("{ss s{s{ss} so} s[ss] sb}", "type", "object", "properties", "name", "const",
                     field_text(function, "name").data, "arguments", arguments, "required", "name",
                     "arguments", "additionalProperties", false);
}

QuernStatus qn_chat_call_schema(json_t **schema, const json_t *tools, const char *name,
                                QuernError *err) {
    *schema = NULL;
    TRY(qn_tools_check(tools, err));
    if (!json_array_size(tools)) return FAIL(err, QUERN_ERR_ARGUMENT, "tool_choice: needs tools");
    const json_t *only = name ? find_function(tools, text_of(name)) : NULL;
    if (name && !only)
        return FAIL(err, QUERN_ERR_ARGUMENT, "tool_choice: '%.80s' is not among the tools", name);
    json_t *choices = json_array();
    int failed = 0;
    for (size_t i = 0; i < (only ? 1 : json_array_size(tools)); i++) {
        const json_t *function = only ? only : qn_tool_function(json_array_get(tools, i));
        failed |= json_array_append_new(choices, schema_of_call(function, i));
    }
    if (!failed) *schema = json_pack("{sO}", "anyOf", choices);
    json_decref(choices);
    return *schema ? QUERN_OK : FAIL_MEMORY(err);
}

static void add_text(Buffer *buffer, Text text) {
    buffer_add(buffer, text.data, text.size);
}

static Text trimmed(Text text) {
    while (text.size && is_blank(*text.data)) text = (Text){text.data + 1, text.size - 1};
    while (text.size && is_blank(text.data[text.size - 1])) text.size--;
    return text;
}

/* NULL if it is not JSON. A lack of memory is left in `out`. */
static json_t *read_json(Text text, size_t flags, size_t *size, Buffer *out) {
    json_error_t error;
    json_t *json = json_loadb(text.data, text.size, READ_FLAGS | flags, &error);
    out->failed |= !json && json_error_code(&error) == json_error_out_of_memory;
    if (size) *size = error.position;
    return json;
}

static bool holds_json(Text text, Buffer *out) {
    json_t *json = read_json(text, 0, NULL, out);
    const bool holds = json;
    json_decref(json);
    return holds;
}

static bool holds_arguments(Text text, const json_t *function, Buffer *out) {
    json_t *json = read_json(text, 0, NULL, out);
    const json_t *schema =
        field_flag(function, "strict", false) ? json_object_get(function, "parameters") : NULL;
    const bool holds = json_is_object(json) && qn_arguments_fit(schema, json);
    json_decref(json);
    return holds;
}

/* The text of a member of a valid JSON object, where a '{', ':' or ',' comes before each key and
 * each value. */
static Text member_text(Text object, const char *name, Buffer *out) {
    bool is_next = false;
    for (int i = 0; object.size > 1; i++) {
        const Text rest = {object.data + 1, object.size - 1};
        size_t size;
        json_t *json = read_json(rest, JSON_DISABLE_EOF_CHECK, &size, out);
        if (!json) break;
        const bool is_key = i % 2 == 0 && text_equal(json_as_text(json), text_of(name));
        json_decref(json);
        if (is_next) return trimmed((Text){rest.data, size});
        is_next = is_key;
        object = trimmed((Text){rest.data + size, rest.size - size});
    }
    return TEXT("");
}

const json_t *qn_call_from_json(const json_t *tools, Text text, Buffer *out) {
    json_t *call = read_json(text, 0, NULL, out);
    const json_t *function = find_function(tools, field_text(call, "name"));
    const char *key = json_object_get(call, "arguments") ? "arguments" : "parameters";
    const json_t *given = json_object_get(call, key);
    Text arguments = json_as_text(given);
    if (json_is_object(given)) arguments = member_text(text, key, out);
    if (!given && json_object_size(call) == 1) arguments = TEXT("{}");
    if (!holds_arguments(arguments, function, out)) function = NULL;
    if (function) add_text(out, arguments);
    json_decref(call);
    return function;
}

static bool allows_type(const json_t *schema, const char *name) {
    const json_t *type = json_object_get(schema, "type");
    bool allows = text_equal(json_as_text(type), text_of(name));
    for (size_t i = 0; i < json_array_size(type); i++)
        allows |= text_equal(json_as_text(json_array_get(type, i)), text_of(name));
    const json_t *choices = json_object_get(schema, "anyOf");
    if (!choices) choices = json_object_get(schema, "oneOf");
    for (size_t i = 0; i < json_array_size(choices); i++)
        allows |= allows_type(json_array_get(choices, i), name);
    return allows;
}

static void add_string(Buffer *out, Text text) {
    json_t *string = json_stringn_nocheck(text.data, text.size);
    char *quoted = json_dumps(string, JSON_ENCODE_ANY);
    out->failed |= !string;
    /* Invalid UTF-8 leaves a gap, and so a call that is not JSON. */
    if (quoted) add_text(out, text_of(quoted));
    free(quoted);
    json_decref(string);
}

/* Strings come bare, so only the schema tells 1 from "1". Templates teach Python's constants. */
static void add_value(Buffer *out, Text text, const json_t *schema) {
    static const char *const constants[][2] = {
        {"True", "true"}, {"False", "false"}, {"None", "null"}};
    if (text_starts(text, TEXT("\n"))) text = (Text){text.data + 1, text.size - 1};
    if (text_ends(text, TEXT("\n"))) text.size--;
    Text json = trimmed(text);
    for (size_t i = 0; i < COUNT(constants); i++)
        if (text_equal(json, text_of(constants[i][0]))) json = text_of(constants[i][1]);
    const bool is_null = text_equal(json, TEXT("null")) && allows_type(schema, "null");
    if (is_null || (!allows_type(schema, "string") && holds_json(json, out)))
        add_text(out, json);
    else
        add_string(out, text);
}

const json_t *qn_call_from_tags(const json_t *tools, const Text *parts, size_t n_parts,
                                Buffer *out) {
    const json_t *function = find_function(tools, trimmed(parts[0]));
    const json_t *schemas = json_object_get(json_object_get(function, "parameters"), "properties");
    const size_t start = out->size;
    add_text(out, TEXT("{"));
    for (size_t i = 1; i + 1 < n_parts; i += 2) {
        const Text key = trimmed(parts[i]);
        if (i > 1) add_text(out, TEXT(", "));
        add_string(out, key);
        add_text(out, TEXT(": "));
        add_value(out, parts[i + 1], json_object_getn(schemas, key.data, key.size));
    }
    add_text(out, TEXT("}"));
    if (out->failed) return NULL;
    const Text arguments = text_at(out->data + start, out->size - start);
    return holds_arguments(arguments, function, out) ? function : NULL;
}
