/* --grammar and --json-schema. */
#include <string.h>

#include "common/generation.h"
#include "format/json.h"
#include "model/source/derive.h"

static const GenerationFlags *const flags = &generation_flags;

static const char *constraint_file(void) {
    return flags->grammar_file ? flags->grammar_file : flags->schema_file;
}

QuernStatus generator_read_constraint(Generator *g, QuernError *err) {
    if (constraint_file())
        return generator_read_file(g, input_read_settings, constraint_file(), GRAMMAR_MAX_BYTES,
                                   &g->constraint, err);
    const char *text = flags->grammar ? flags->grammar : flags->schema;
    if (!text) return QUERN_OK;
    g->constraint = (Bytes){strdup(text), strlen(text)};
    return g->constraint.bytes ? QUERN_OK : FAIL_MEMORY(err);
}

/* Whole numbers stay exact if they all fit in 64 bits. The second reader takes larger ones, and
 * explains what is wrong. */
QuernStatus generation_parse_schema(json_t **schema, Bytes text, const char *name,
                                    QuernError *err) {
    const Text bare = without_bom((Text){text.bytes, text.size});
    *schema = json_loadb(bare.data, bare.size,
                         JSON_DECODE_ANY | JSON_ALLOW_NUL | JSON_REJECT_DUPLICATES, NULL);
    if (*schema) return QUERN_OK;
    const QuernStatus status = qn_json_parse(schema, text.bytes, text.size, name, err);
    if (status && flags->schema && !strchr(flags->schema, '{'))
        qn_error_hint(err, "--json-schema-file reads a file");
    return status;
}

/* The number of logits comes from the graph, so that a bad grammar need not wait for the weights.
 */
static QuernStatus make_lexicon(Generator *g, QuernError *err) {
    Graph graph = {0};
    ModelInfo info;
    TRY(qn_source_split_latents(&g->source, err));
    QuernStatus status = qn_source_graph(g->source, &graph, &info, err);
    if (!status) status = qn_lexicon_new(&g->lexicon, g->vocab, graph.vocab_size, err);
    qn_graph_free(&graph);
    return status;
}

QuernStatus generator_compile_constraint(Generator *g, QuernError *err) {
    const char *name = constraint_file() ? constraint_file()
                       : flags->grammar  ? "--grammar"
                                         : "--json-schema";
    TRY(make_lexicon(g, err));
    json_t *schema = NULL;
    if (flags->schema || flags->schema_file)
        TRY(generation_parse_schema(&schema, g->constraint, name, err));
    const Bytes text = g->constraint;
    const QuernStatus status =
        schema ? qn_grammar_from_schema(&g->grammar, g->lexicon, schema, NULL, NULL, err)
               : qn_grammar_new(&g->grammar, g->lexicon, text.bytes, text.size, err);
    json_decref(schema);
    if (status) qn_error_prefix(err, name);
    if (status && flags->grammar && !strchr(flags->grammar, '='))
        qn_error_hint(err, "--grammar-file reads a file");
    TRY(status);

    /* A trial matcher refuses a hopeless grammar before the weights are read. */
    Matcher *trial;
    TRY(qn_matcher_new(&trial, g->grammar, err));
    qn_matcher_free(trial);
    return QUERN_OK;
}
