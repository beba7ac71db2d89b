/* Running statements, and so whole templates. Scopes and loops live in the arena, since a
 * namespace can carry a macro or a loop out of the block that made it. */
#include <stdlib.h>

#include "jinja/syntax.h"

typedef enum Flow { FLOW_ON, FLOW_BREAK, FLOW_CONTINUE } Flow;

typedef struct Loop {
    const Node *node;
    List all, kept; /* the items, and those of the first `n_tried` that pass its condition */
    size_t n_tried, index;
    Scope trial;
} Loop;

static Flow execute(Run *r, Scope *scope, const Node *node, String *out);

static void assign(Run *r, Scope *scope, const Node *target, Value value) {
    descend(r);
    if (target->kind == EXPR_NAME) {
        qn_tpl_put(r, &scope->names, target->value, value);
    } else if (target->kind == EXPR_ATTRIBUTE) {
        const Value owner = qn_tpl_evaluate(r, scope, target->a);
        if (owner.kind != V_NAMESPACE) qn_tpl_type_error(r, owner, "a namespace");
        qn_tpl_put(r, owner.dict, target->value, value);
    } else {
        const List items = qn_tpl_items(r, value);
        size_t i = 0;
        for (target = target->b; target && i < items.count; target = target->next)
            assign(r, scope, target, list_at(&items, i++));
        if (target || i < items.count)
            RAISE(r, "there are too %s values to unpack", target ? "few" : "many");
    }
    ascend(r);
}

/* Whether the loop has an item `index`. Its condition is tried no sooner than it must be, since the
 * body may change what it reads. */
static bool reaches(Run *r, Loop *loop, size_t index) {
    while (index >= loop->kept.count && loop->n_tried < loop->all.count) {
        const Value item = list_at(&loop->all, loop->n_tried++);
        assign(r, &loop->trial, loop->node->target, item);
        if (qn_tpl_truth(qn_tpl_evaluate(r, &loop->trial, loop->node->d)))
            qn_tpl_push(r, &loop->kept, item);
    }
    return index < loop->kept.count;
}

Value qn_tpl_loop_field(Run *r, Loop *loop, Value name) {
    const String s = *name.string;
    const int64_t i = loop->index;
    if (string_is(s, "index0")) return int_value(i);
    if (string_is(s, "index")) return int_value(i + 1);
    if (string_is(s, "first")) return bool_value(!i);
    if (string_is(s, "last")) return bool_value(!reaches(r, loop, i + 1));
    if (string_is(s, "previtem") && i) return list_at(&loop->kept, i - 1);
    if (string_is(s, "nextitem") && reaches(r, loop, i + 1)) return list_at(&loop->kept, i + 1);
    if (string_is(s, "depth") || string_is(s, "depth0")) return int_value(string_is(s, "depth"));
    const bool is_length = string_is(s, "length"), from_one = string_is(s, "revindex");
    if (!is_length && !from_one && !string_is(s, "revindex0"))
        return (Value){.kind = V_UNDEFINED, .string = name.string};
    reaches(r, loop, SIZE_MAX);
    const int64_t length = loop->kept.count;
    if (is_length) return int_value(length);
    return int_value(from_one ? length - i : length - i - 1);
}

static Flow run_for(Run *r, const Scope *outer, const Node *node, String *out) {
    const List all = qn_tpl_items(r, qn_tpl_evaluate(r, outer, node->a));
    Loop *loop = NEW(r, Loop, .node = node, .all = all, .trial.outer = outer);
    if (!node->d) {
        loop->kept = all;
        loop->n_tried = all.count;
    }
    Scope *scope = NEW(r, Scope, .outer = outer);
    const Value name = string_value(r, OWN("loop"));
    qn_tpl_put(r, &scope->names, name, (Value){.kind = V_LOOP, .loop = loop});
    bool completed = false; /* Jinja runs the else unless some pass got to its end */
    Flow flow = FLOW_ON;
    for (size_t i = 0; flow != FLOW_BREAK && reaches(r, loop, i); i++) {
        loop->index = i;
        scope->names.count = 1;
        assign(r, scope, node->target, list_at(&loop->kept, i));
        flow = execute(r, scope, node->b, out);
        completed |= flow == FLOW_ON;
    }
    if (completed || !node->c) return FLOW_ON;
    return execute(r, NEW(r, Scope, .outer = outer), node->c, out);
}

static Flow run_if(Run *r, Scope *scope, const Node *node, String *out) {
    /* A chain of elifs takes no depth. */
    while (!qn_tpl_truth(qn_tpl_evaluate(r, scope, node->a))) {
        node = node->c;
        if (!node) return FLOW_ON;
        if (node->kind != STMT_IF || node->next) return execute(r, scope, node, out);
    }
    return execute(r, scope, node->b, out);
}

static Flow run_with(Run *r, const Scope *outer, const Node *node, String *out) {
    Scope *scope = NEW(r, Scope, .outer = outer);
    for (const Node *set = node->c; set; set = set->next)
        assign(r, scope, set->target, qn_tpl_evaluate(r, outer, set->a));
    return execute(r, scope, node->b, out);
}

static void print(Run *r, Scope *scope, const Node *node, String *out) {
    qn_tpl_add(r, out, qn_tpl_str(r, qn_tpl_evaluate(r, scope, node->a)));
}

static void define(Run *r, Scope *scope, const Node *node) {
    const Value macro = {.kind = V_MACRO, .macro = NEW(r, Macro, node, scope)};
    qn_tpl_put(r, &scope->names, node->value, macro);
}

static Flow execute(Run *r, Scope *scope, const Node *node, String *out) {
    Flow flow = FLOW_ON;
    descend(r);
    for (; node && flow == FLOW_ON; node = node->next) {
        r->line = node->line;
        spend(r, 1);
        switch (node->kind) {
        case STMT_IF: flow = run_if(r, scope, node, out); break;
        case STMT_FOR: flow = run_for(r, scope, node, out); break;
        case STMT_WITH: flow = run_with(r, scope, node, out); break;
        case STMT_SET: assign(r, scope, node->target, qn_tpl_evaluate(r, scope, node->a)); break;
        case STMT_MACRO: define(r, scope, node); break;
        case STMT_BREAK: flow = FLOW_BREAK; break;
        case STMT_CONTINUE: flow = FLOW_CONTINUE; break;
        default: print(r, scope, node, out);
        }
    }
    ascend(r);
    return flow;
}

Value qn_tpl_capture(Run *r, const Scope *outer, const Node *body) {
    String out = {0};
    execute(r, NEW(r, Scope, .outer = outer), body, &out);
    return string_value(r, out);
}

typedef struct RenderJob {
    const Node *body;
    const json_t *own, *given;
    OriginRule *rule;
    Rendering *result;
} RenderJob;

static const Scope *scope_of(Run *r, const json_t *names, OriginRule *rule, const Scope *outer) {
    if (!json_is_object(names)) return outer;
    return NEW(r, Scope, *qn_tpl_from_json(r, &(JsonPlace){.value = names}, rule).dict, outer);
}

time_t qn_template_time(const json_t *given) {
    const json_t *seconds = json_object_get(given, TEMPLATE_TIME);
    return json_is_integer(seconds) ? (time_t)json_integer_value(seconds) : time(NULL);
}

static void render(Run *r, void *arg) {
    const RenderJob *job = arg;
    r->now = qn_template_time(job->given);
    const Scope *scope = scope_of(r, job->given, job->rule, scope_of(r, job->own, NULL, NULL));
    const String s = *qn_tpl_capture(r, scope, job->body).string;
    char *text = calloc(s.size + 1, 2);
    if (!text) qn_tpl_fail(r, QUERN_ERR_MEMORY, "out of memory");
    *job->result = (Rendering){text, (uint8_t *)text + s.size + 1, s.size};
    memcpy(text, s.data, s.size);
    if (s.origins) memcpy(job->result->origins, s.origins, s.size);
}

QuernStatus qn_template_render(const Template *compiled, const json_t *own_names,
                               const json_t *given, OriginRule *rule, Rendering *result,
                               QuernError *err) {
    Run r;
    *result = (Rendering){0};
    const QuernStatus status = qn_tpl_attempt(
        &r, render, &(RenderJob){compiled->body, own_names, given, rule, result}, err);
    qn_tpl_free_blocks(r.blocks);
    return status;
}
