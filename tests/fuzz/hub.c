/* What the hub client reads itself: a path from the environment, and a repository's names. */
#include <stdlib.h>

#include "fuzz.h"
#include "hub/internal.h"

static QuernError err;

static void take_string(char *string, size_t capacity, Text *input) {
    const Text part = take_part(input);
    snprintf(string, capacity, "%.*s", (int)part.size, part.data);
}

/* The parts are a path, a repository, a type, and then files. */
void fuzz_hub(Text input) {
    static Repo repo;
    static char type[64];
    char text[2 * PATH_MAX], path[PATH_MAX];
    take_string(text, sizeof(text), &input);
    if (OK(qn_hub_expand(path, text, &err)) && !strpbrk(text, "~$") && strcmp(path, text) != 0)
        abort();

    take_string(repo.id, sizeof(repo.id), &input);
    take_string(type, sizeof(type), &input);
    repo.type = *type ? type : NULL;
    repo.files = json_object();
    while (input.size) {
        take_string(text, sizeof(text), &input);
        json_object_set_new_nocheck(repo.files, text, json_null());
    }
    bool named_whole;
    const char *chosen = qn_hub_choose_gguf(&repo, &named_whole);
    if (chosen && !json_object_get(repo.files, chosen)) abort();
    if (!repo.type && qn_hub_has_gguf(&repo) != (chosen != NULL)) abort();
    qn_hub_name_ggufs(&repo, false, type, sizeof(type));
    json_decref(repo.files);
}
