// The layout of the cache. In a page each head has its keys and then its values, in quads of four
// dimensions: keys by quad and then position, values by position and then quad, so that
// neighbouring invocations read neighbouring bytes. With q8_0 the codes are followed by a half for
// each span. TYPE_A is the keys' type, TYPE_B the values', and SIZE a head's, padded to spans.
const uint QUADS = SIZE / 4;

int table_of(StepRow token) {
    return args.cache.kind == STATE_FULL ? token.full_table : token.window_table;
}

uint64_t head_at(int table, uint head, uint position, bool is_key) {
    const uint64_t page = unit_of(args.cache.pages, Words(push.pages).at[table + position / PAGE]);
    return page + head * (args.cache.key_bytes + args.cache.value_bytes) +
           (is_key ? 0 : args.cache.key_bytes);
}

uint quad_index(uint position, uint quad, bool is_key) {
    return is_key ? quad * PAGE + position % PAGE : position % PAGE * QUADS + quad;
}

// Counted in halves.
uint scale_index(uint position, uint quad) {
    return 2 * PAGE * QUADS + quad / 8 * PAGE + position % PAGE;
}
