/* What the JSON of test_chat*.py cannot carry: threads, and text that is not UTF-8. */
#include <pthread.h>

#include "chat/chat.h"
#include "grammar/grammar.h"
#include "scratch.h"
#include "tokenizer/fields.h"

static const char tokenizer[] =
    "{\"added_tokens\": [{\"id\": 2, \"content\": \"<s>\", \"special\": true}],"
    " \"model\": {\"type\": \"BPE\", \"vocab\": {\"a\": 0, \"b\": 1}, \"merges\": []}}";

static const char tools_text[] =
    "[{\"name\": \"bare\"}, {\"name\": \"f\", \"parameters\": {\"$defs\": {\"n\": {\"const\": 7}},"
    " \"properties\": {\"x\": {\"$ref\": \"#/$defs/n\"}}}}]";

typedef struct Talker {
    const Chat *chat;
    const ChatRequest *request;
    Text expected;
    int n_right;
} Talker;

enum { N_THREADS = 4, N_ROUNDS = 200 };

static void *talk(void *arg) {
    Talker *t = arg;
    for (int i = 0; i < N_ROUNDS; i++) {
        ChatPrompt prompt;
        t->n_right += !qn_chat_prompt(t->chat, t->request, &prompt, NULL) &&
                      text_equal((Text){prompt.text, prompt.size}, t->expected) &&
                      prompt.ids[0] == 2;
        qn_chat_prompt_free(&prompt);
    }
    return NULL;
}

static void assert_threads_get(const char *source, const char *content, const char *expected) {
    QuernVocab *vocab;
    Chat *chat;
    put_text("tokenizer.json", tokenizer);
    assert_ok(quern_vocab_open(&vocab, "tokenizer.json", &err));
    assert_ok(qn_chat_open(&chat, vocab, text_of(source), &err));
    json_t *messages = json_pack("[{ss s[{ss so}] sn}]", "role", "user", "content", "type", "text",
                                 "text", json_string_nocheck(content), "name");
    json_t *before = json_deep_copy(messages);
    const ChatRequest request = {.messages = messages};
    pthread_t threads[N_THREADS];
    Talker talkers[N_THREADS];
    for (int i = 0; i < N_THREADS; i++) {
        talkers[i] = (Talker){chat, &request, text_of(expected), 0};
        assert_int_equal(pthread_create(&threads[i], NULL, talk, &talkers[i]), 0);
    }
    for (int i = 0; i < N_THREADS; i++) pthread_join(threads[i], NULL);
    for (int i = 0; i < N_THREADS; i++) assert_int_equal(talkers[i].n_right, N_ROUNDS);
    assert_true(json_equal(messages, before));
    json_decref(messages);
    json_decref(before);
    qn_chat_close(chat);
    quern_vocab_close(vocab);
}

TEST(threads_share_a_template_and_a_request) {
    assert_threads_get("{{ '<s' '>' + messages[0].content + 'b' ~ [1] + [2]|string }}", "a",
                       "<s>ab[1][2]");
}

TEST(invalid_bytes_pass_through) {
    assert_threads_get("{% set s = messages[0].content %}<s>{{ s|trim|upper }}{{ s[-2:]|tojson }}",
                       " a\xff\xe2\x82", "<s>A\xff\xe2\x82\"\xe2\x82\"");
}

TEST(a_reply_may_be_cut_inside_characters) {
    static const char text[] = "<think>\xc3\xa9</think>\xff<tool_call>{\"name\": \"f\", "
                               "\"arguments\": {\"x\": \"\xc3\xa9\"}}</tool_call>"
                               "<tool_call><function=f><parameter=x>\xff</parameter></function>";
    json_t *tools = json_loads(tools_text, 0, NULL);
    Reply *reply;
    ReplyParts news;
    assert_ok(qn_reply_new(&reply, REPLY_FRESH, tools, &err));
    json_decref(tools);
    for (const char *at = text; *at; at++)
        assert_ok(qn_reply_feed(reply, (Text){at, 1}, !at[1], &news, &err));
    const ReplyParts whole = qn_reply_whole(reply);
    assert_true(text_equal(whole.reasoning, TEXT("\xc3\xa9")));
    assert_true(text_equal(whole.content, TEXT("\xff<tool_call><function=f><parameter=x>\xff"
                                               "</parameter></function>")));
    assert_int_equal(whole.n_calls, 1);
    assert_string_equal(whole.calls[0].name, "f");
    assert_string_equal(whole.calls[0].arguments, "{\"x\": \"\xc3\xa9\"}");
    qn_reply_free(reply);
}

TEST(the_schema_of_a_call_compiles) {
    json_t *tools = json_loads(tools_text, 0, NULL), *schema;
    Buffer gbnf = {0};
    assert_ok(qn_chat_call_schema(&schema, tools, NULL, &err));
    assert_ok(qn_gbnf_add_schema(&gbnf, "root", schema, &err));
    assert_non_null(memmem(gbnf.data, gbnf.size, "\"7\"", 3));
    free(gbnf.data);
    json_decref(schema);
    json_decref(tools);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        SCRATCH_TEST(threads_share_a_template_and_a_request),
        SCRATCH_TEST(invalid_bytes_pass_through),
        cmocka_unit_test(a_reply_may_be_cut_inside_characters),
        cmocka_unit_test(the_schema_of_a_call_compiles),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
