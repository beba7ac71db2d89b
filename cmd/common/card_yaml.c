/* A model card's front matter: YAML between two lines of three dashes. */
#include <ctype.h>
#include <stdlib.h>

#include "base/buffer.h"
#include "cli/report.h"
#include "common/card_internal.h"
#include "config.h"

#if QN_HAVE_YAML
#include <yaml.h>

enum { MAX_BYTES = 16 << 20, MAX_DEPTH = 32, MAX_ANCHORS = 1024, MAX_VALUES = 1 << 20 };

typedef struct Reader {
    yaml_parser_t parser;
    yaml_event_t event;
    json_t *anchors;
    size_t n_values, n_anchors;
    QuernError *err;
} Reader;

static QuernStatus damaged(const Reader *r, yaml_mark_t place, const char *why) {
    return FAIL(r->err, QUERN_ERR_FORMAT, "line %zu: %s", place.line + 1, why);
}

static QuernStatus next_event(Reader *r) {
    yaml_event_delete(&r->event);
    if (yaml_parser_parse(&r->parser, &r->event)) return QUERN_OK;
    if (r->parser.error == YAML_MEMORY_ERROR) return FAIL_MEMORY(r->err);
    if (r->parser.error == YAML_READER_ERROR)
        return FAIL(r->err, QUERN_ERR_FORMAT, "the front matter is not UTF-8 text: %s",
                    r->parser.problem);
    return damaged(r, r->parser.problem_mark, r->parser.problem);
}

static json_t *new_scalar(const yaml_event_t *event) {
    static const char *const nulls[] = {"", "~", "null", "Null", "NULL"};
    const char *text = (const char *)event->data.scalar.value;
    for (size_t i = 0; event->data.scalar.style == YAML_PLAIN_SCALAR_STYLE && i < COUNT(nulls); i++)
        if (!strcmp(text, nulls[i])) return json_null();
    return json_string(text);
}

/* The key << brings in the keys of a mapping, or of each in a list. */
static QuernStatus merge(Reader *r, json_t *object, json_t *from) {
    const bool is_list = json_is_array(from);
    for (size_t i = 0; i < (is_list ? json_array_size(from) : 1); i++) {
        json_t *other = is_list ? json_array_get(from, i) : from;
        if (!json_is_object(other)) return damaged(r, r->event.start_mark, "<< needs a mapping");
        r->n_values += 1 + json_object_size(other);
        if (r->n_values > MAX_VALUES) return damaged(r, r->event.start_mark, "too many values");
        if (json_object_update_missing(object, other)) return FAIL_MEMORY(r->err);
    }
    return QUERN_OK;
}

static QuernStatus read_node(Reader *r, json_t **node, int depth);

static QuernStatus read_items(Reader *r, json_t *parent, int depth) {
    for (;;) {
        json_auto_t *first = NULL, *value = NULL;
        TRY(next_event(r));
        if (r->event.type == YAML_SEQUENCE_END_EVENT || r->event.type == YAML_MAPPING_END_EVENT)
            return QUERN_OK;
        TRY(read_node(r, &first, depth));
        if (json_is_array(parent)) {
            if (json_array_append(parent, first)) return FAIL_MEMORY(r->err);
            continue;
        }
        TRY(next_event(r));
        TRY(read_node(r, &value, depth));
        const char *key = json_string_value(first);
        if (!key || json_string_length(first) > 255) continue; /* it is none that we read */
        if (!strcmp(key, "<<"))
            TRY(merge(r, parent, value));
        else if (json_object_set(parent, key, value))
            return FAIL_MEMORY(r->err);
    }
}

/* Reads the node that the current event starts. The caller frees it, even on failure. */
static QuernStatus read_node(Reader *r, json_t **node, int depth) {
    const yaml_event_t *event = &r->event;
    const yaml_char_t *anchor;
    if (depth > MAX_DEPTH) return damaged(r, event->start_mark, "nested too deeply");
    if (++r->n_values > MAX_VALUES) return damaged(r, event->start_mark, "too many values");
    if (event->type == YAML_ALIAS_EVENT) {
        *node = json_incref(json_object_get(r->anchors, (const char *)event->data.alias.anchor));
        return *node ? QUERN_OK : damaged(r, event->start_mark, "an alias of no finished anchor");
    }
    if (event->type == YAML_SCALAR_EVENT) {
        *node = new_scalar(event);
        anchor = event->data.scalar.anchor;
    } else if (event->type == YAML_SEQUENCE_START_EVENT) {
        *node = json_array();
        anchor = event->data.sequence_start.anchor;
    } else {
        *node = json_object();
        anchor = event->data.mapping_start.anchor;
    }
    json_auto_t *name = anchor ? json_string((const char *)anchor) : NULL; /* outlasts the event */
    if (!*node || (anchor && !name)) return FAIL_MEMORY(r->err);
    if (name && ++r->n_anchors > MAX_ANCHORS)
        return damaged(r, event->start_mark, "too many anchors");
    if (event->type != YAML_SCALAR_EVENT) TRY(read_items(r, *node, depth + 1));
    if (name && json_object_set(r->anchors, json_string_value(name), *node))
        return FAIL_MEMORY(r->err);
    return QUERN_OK;
}

static QuernStatus read_document(Reader *r, json_t **json) {
    for (int i = 0; i < 3; i++) TRY(next_event(r)); /* the stream, the document, its node */
    const yaml_mark_t start = r->event.start_mark;
    TRY(read_node(r, json, 0));
    for (int i = 0; i < 2; i++) TRY(next_event(r)); /* which finds any text after the node */
    if (json_is_object(*json) || json_is_null(*json)) return QUERN_OK;
    return damaged(r, start, "the front matter is not a list of KEY: VALUE");
}

/* `yaml` starts with its line of dashes, so that lines have their numbers in the file. */
static QuernStatus parse_yaml(json_t **json, Text yaml, QuernError *err) {
    if (yaml.size > MAX_BYTES)
        return FAIL(err, QUERN_ERR_FORMAT, "the front matter has over %d bytes", MAX_BYTES);
    Buffer text = {0};
    for (size_t i = 0; i < yaml.size; i++) { /* people indent with tabs, which YAML forbids */
        const Text piece = yaml.data[i] == '\t' ? TEXT("  ") : (Text){yaml.data + i, 1};
        buffer_add(&text, piece.data, piece.size);
    }
    Reader r = {.anchors = json_object(), .err = err};
    const bool ready = !text.failed && r.anchors && yaml_parser_initialize(&r.parser);
    if (ready) yaml_parser_set_input_string(&r.parser, text.data, text.size);
    const QuernStatus status = ready ? read_document(&r, json) : FAIL_MEMORY(err);
    yaml_event_delete(&r.event);
    if (ready) yaml_parser_delete(&r.parser);
    json_decref(r.anchors);
    free(text.data);
    if (status || !json_is_object(*json)) {
        json_decref(*json);
        *json = NULL;
    }
    return status;
}
#else
static QuernStatus parse_yaml(json_t **json, Text yaml, QuernError *err) {
    (void)json, (void)yaml, (void)err;
    report_warning("README.md: this build has no libyaml, so the licence and tags are left out");
    return QUERN_OK;
}
#endif

static bool is_line_end(char c) {
    return c == '\r' || c == '\n';
}

/* Takes a line, and returns it without the blanks at its end. */
static Text take_line(Text *rest) {
    Text line = {rest->data, 0};
    while (line.size < rest->size && !is_line_end(line.data[line.size])) line.size++;
    const size_t taken = MIN(line.size + 1, rest->size);
    *rest = (Text){rest->data + taken, rest->size - taken};
    while (line.size && isblank((uint8_t)line.data[line.size - 1])) line.size--;
    return line;
}

QuernStatus parse_front_matter(json_t **json, Text readme, QuernError *err) {
    *json = NULL;
    if (text_starts(readme, TEXT("\xff\xfe")) || text_starts(readme, TEXT("\xfe\xff")))
        return FAIL(err, QUERN_ERR_FORMAT, "is UTF-16, not UTF-8");
    Text rest = without_bom(readme), line = {0};
    const char *start = rest.data;
    while (rest.size && !line.size) line = take_line(&rest);
    if (!text_equal(line, TEXT("---"))) return QUERN_OK;
    while (rest.size) {
        line = take_line(&rest);
        if (text_equal(line, TEXT("---")))
            return parse_yaml(json, (Text){start, line.data - start}, err);
    }
    return FAIL(err, QUERN_ERR_FORMAT, "the front matter has no closing line of ---");
}
