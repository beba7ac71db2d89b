/* RWKV's World tokenizer. Its tokens are any bytes, which a GGUF spells with Python's escapes. */
#pragma once

#define RWKV_VOCAB_FILE "rwkv_vocab_v20230424.txt"

/* The layout that the World models were trained on, for those that come with no template. */
#define RWKV_TEMPLATE                                                                              \
    "{{ bos_token }}{% for m in messages %}{{ m.role | capitalize }}: {{ m.content | trim }}\n\n"  \
    "{% endfor %}{% if add_generation_prompt %}Assistant:{% endif %}"

/* In bytes. It bounds how often a byte of text is read; the published vocabulary needs 128. */
enum { MAX_RWKV_TOKEN = 1024 };

/* The value of a hexadecimal digit, or -1. */
static inline int hex_digit(char c) {
    if (c >= '0' && c <= '9') return c - '0';
    return (c | 32) >= 'a' && (c | 32) <= 'f' ? (c | 32) - 'a' + 10 : -1;
}

/* The byte that a backslash and this character stand for. */
static inline char escaped_byte(char c) {
    return c == 't' ? '\t' : c == 'n' ? '\n' : c == 'r' ? '\r' : c;
}
