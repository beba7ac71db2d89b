/* Telling a repository's GGUF models from the side files that lie beside them.
 *
 * A word in a name is only a clue. "m-MTP-Q8_0.gguf" is a prediction head in one repository, and in
 * the next a whole model that has kept its head. So names rank the files, and the header of the
 * chosen one has the last word. */
#include <ctype.h>
#include <fnmatch.h>
#include <stdlib.h>
#include <string.h>

#include "format/gguf_internal.h"
#include "hub/internal.h"

/* What a file's name suggests, from the likeliest to be a model to the least. */
typedef enum NameClass {
    NAME_MODEL,
    NAME_DOUBTFUL,  /* has one of the side_words */
    NAME_SIDE_FILE, /* a projector or an importance matrix */
    NAME_OTHER,     /* no GGUF file, or a shard after the first */
} NameClass;

static const char *const side_words[] = {
    "mtp",       "nextn",     "eagle",   "eagle3", "dflash",  "dspark",  "draft", "drafter",
    "assistant", "projector", "vocoder", "lora",   "adapter", "cvector", "vocab", "tokenizer",
};

/* Tried in turn when no type is asked for; the empty one matches any file. */
static const char *const default_types[] = {"Q4_K_M", "Q8_0", ""};

static bool matches(const char *pattern, const char *name) {
    return !fnmatch(pattern, name, FNM_CASEFOLD);
}

static bool starts_with_word(const char *text, const char *word) {
    return !strncasecmp(text, word, strlen(word)) && !isalnum((uint8_t)text[strlen(word)]);
}

/* The top count of `word` in one part of a path, since folders repeat their files' names. */
static int count_word(const char *path, const char *word) {
    int count = 0, most = 0;
    for (const char *at = path; *at; at++) {
        if (*at == '/') count = 0;
        if ((at == path || !isalnum((uint8_t)at[-1])) && starts_with_word(at, word)) count++;
        most = MAX(most, count);
    }
    return most;
}

/* One that leads the file's name counts twice. */
static int count_side_words(const char *path) {
    int count = 0;
    for (size_t i = 0; i < COUNT(side_words); i++)
        count +=
            count_word(path, side_words[i]) + starts_with_word(file_name_of(path), side_words[i]);
    return count;
}

/* "m-IQ2_M-imatrix.gguf" was quantized with a matrix. "m-Q8_0-imatrix.gguf" is the matrix, since
 * types of 8 bits and more use none. In "m-imatrix-BF16.gguf" the word is part of a name. */
static bool names_matrix(const char *base) {
    static const char *const models[] = {
        "*[-._it]q[1-6]*",     "*[-._][mn][xv]fp4*",     "*imatrix*[-._][qf][0-9]*",
        "*imatrix*[-._]bf16*", "*imatrix*[-._]fp[0-9]*",
    };
    if (!matches("*imatrix*", base)) return false;
    if (matches("imatrix*", base) || matches("*.imatrix.gguf", base)) return true;
    for (size_t i = 0; i < COUNT(models); i++)
        if (matches(models[i], base)) return false;
    return true;
}

static bool names_projector(const Repo *repo, const char *name) {
    return matches("*mmproj*", file_name_of(name)) ||
           count_word(name, "mmproj") > count_word(file_name_of(repo->id), "mmproj");
}

static NameClass classify_name(const Repo *repo, const char *name) {
    size_t shard = 0, n_shards;
    qn_gguf_shard_suffix(name, &shard, &n_shards);
    if (shard || !matches("*.gguf", name)) return NAME_OTHER;

    /* What the repository is called belongs to the model's own name. */
    const char *base = file_name_of(name), *own = file_name_of(repo->id);
    if (names_projector(repo, name) || names_matrix(base)) return NAME_SIDE_FILE;
    NameClass class = NAME_MODEL;
    for (size_t i = 0; i < COUNT(side_words); i++) {
        const char *word = side_words[i];
        /* Converters put the word first, as in "mtp-m-Q8_0.gguf". */
        const bool leads = starts_with_word(base, word) && !starts_with_word(own, word);
        if (leads || count_word(name, word) > count_word(own, word)) class = NAME_DOUBTFUL;
    }
    return class;
}

static bool has_class(const Repo *repo, NameClass class) {
    const char *name;
    json_t *unused;
    json_object_foreach(repo->files, name, unused) {
        if (classify_name(repo, name) == class) return true;
    }
    return false;
}

/* Doubtful names are accepted if there are no others, or if the user's type has a side word. */
static NameClass worst_allowed(const Repo *repo) {
    const bool spelled = repo->type && count_side_words(repo->type);
    return spelled || !has_class(repo, NAME_MODEL) ? NAME_DOUBTFUL : NAME_MODEL;
}

bool qn_hub_has_gguf(const Repo *repo) {
    return has_class(repo, NAME_MODEL) || has_class(repo, NAME_DOUBTFUL);
}

/* The type must be a whole word: F16 is not in "BF16", nor Q4_K in "Q4_K_M". */
static bool names_type(const char *name, const char *type) {
    const size_t length = strlen(type);
    for (const char *at = name; length && (at = strcasestr(at, type)); at++)
        if ((at == name || !isalnum((uint8_t)at[-1])) && strchr("-./", at[length])) return true;
    return !length;
}

/* The path, with or without its ".gguf", or the last part of it with. */
static bool names_whole(const char *name, const char *type) {
    const size_t length = strlen(type);
    if (!matches("*.gguf", name)) return false;
    if (!strcasecmp(file_name_of(name), type)) return true;
    return !strncasecmp(name, type, length) && (!name[length] || matches(".gguf", name + length));
}

/* Of several matches the shortest is the plainest: "m-Q4_0.gguf" rather than "m-x-Q4_0.gguf". */
static bool is_plainer(const char *name, const char *other) {
    if (!other) return true;
    const int words = count_side_words(name), other_words = count_side_words(other);
    if (words != other_words) return words < other_words;
    if (strlen(name) != strlen(other)) return strlen(name) < strlen(other);
    return strcmp(name, other) < 0;
}

static const char *find_whole(const Repo *repo) {
    const char *name, *best = NULL;
    json_t *unused;
    json_object_foreach(repo->files, name, unused) {
        if (!names_whole(name, repo->type)) continue;
        if (!strcmp(name, repo->type)) return name;
        if (is_plainer(name, best)) best = name;
    }
    return best;
}

static const char *find_type(const Repo *repo, const char *type) {
    const NameClass worst = worst_allowed(repo);
    const char *name, *best = NULL;
    json_t *unused;
    json_object_foreach(repo->files, name, unused) {
        if (classify_name(repo, name) <= worst && names_type(name, type) && is_plainer(name, best))
            best = name;
    }
    return best;
}

const char *qn_hub_choose_gguf(const Repo *repo, bool *named_whole) {
    const char *name = repo->type ? find_whole(repo) : NULL;
    *named_whole = name;
    if (repo->type) return name ? name : find_type(repo, repo->type);
    for (size_t i = 0; !name && i < COUNT(default_types); i++)
        name = find_type(repo, default_types[i]);
    return name;
}

static bool is_head_name(const Repo *repo, const char *name) {
    return classify_name(repo, name) <= NAME_DOUBTFUL && matches("mtp-*", file_name_of(name));
}

/* The model's own name counts first. Then the type that was asked for, and then a small one, since
 * rounding costs a head only a few hits. */
static int head_rank(const Repo *repo, const char *name, const char *model) {
    if (model && !strcasecmp(file_name_of(name) + strlen("mtp-"), file_name_of(model))) return 0;
    if (repo->type && names_type(name, repo->type)) return 1;
    int rank = 0;
    while (rank + 1 < (int)COUNT(default_types) && !names_type(name, default_types[rank])) rank++;
    return 2 + rank;
}

const char *qn_hub_choose_head(const Repo *repo, const char *model) {
    const char *name, *best = NULL;
    int best_rank = INT_MAX;
    json_t *unused;
    json_object_foreach(repo->files, name, unused) {
        if (!is_head_name(repo, name)) continue;
        const int rank = head_rank(repo, name, model);
        if (rank > best_rank || (rank == best_rank && !is_plainer(name, best))) continue;
        best = name;
        best_rank = rank;
    }
    return best;
}

/* Vision files */

/* The bits of the type whose name starts here, such as "Q4_K_M" or "bf16"; 0 for another word. */
static int bits_at(const char *word) {
    static const char *const prefixes[] = {"q", "iq", "tq", "f", "fp", "bf", "mxfp", "nvfp"};
    for (size_t i = 0; i < COUNT(prefixes); i++) {
        const char *digits = word + strlen(prefixes[i]);
        if (!strncasecmp(word, prefixes[i], strlen(prefixes[i])) && isdigit((uint8_t)*digits))
            return (int)MIN(strtol(digits, NULL, 10), 64);
    }
    return 0;
}

typedef struct NameParts {
    char type[32]; /* the last that it has, or nothing */
    int n_foreign; /* other words that the model's path lacks */
} NameParts;

static NameParts split_name(const char *path, const char *model) {
    NameParts parts = {0};
    for (const char *at = path; *at;) {
        const bool is_type = bits_at(at);
        int length = 0;
        while (isalnum((uint8_t)at[length]) || (is_type && at[length] == '_')) length++;
        char word[sizeof(parts.type)];
        snprintf(word, sizeof(word), "%.*s", length, at);
        if (is_type)
            memcpy(parts.type, word, sizeof(word));
        else if (length && !count_word("mmproj model", word) && !count_word(model, word))
            parts.n_foreign++;
        at += MAX(length, 1);
    }
    return parts;
}

/* How many of the model's folders lie below the file's; more than any if it is not above them. */
static int folders_apart(const char *name, const char *model) {
    const size_t length = (size_t)(file_name_of(name) - name);
    if (strncmp(name, model, length) != 0) return INT_MAX;
    int count = 0;
    for (const char *at = model + length; *at; at++) count += *at == '/';
    return count;
}

enum { N_TOWER_RANKS = 4 };

/* Each counts only where those before it are equal, and less is better. A repository may hold
 * several models, so the name comes before the type. */
static void rank_tower(int ranks[N_TOWER_RANKS], const char *name, const char *model) {
    const NameParts own = split_name(name, model), wanted = split_name(model, model);
    const int bits = *own.type ? bits_at(own.type) : 16;
    const int wanted_bits = *wanted.type ? bits_at(wanted.type) : 16;
    ranks[0] = folders_apart(name, model);
    ranks[1] = own.n_foreign;
    ranks[2] = abs(bits - wanted_bits);
    ranks[3] = strcasecmp(own.type, wanted.type) != 0;
}

const char *qn_hub_choose_tower(const Repo *repo, const char *model) {
    const char *name, *best = NULL;
    int best_ranks[N_TOWER_RANKS] = {0};
    json_t *unused;
    if (!model) return NULL;
    json_object_foreach(repo->files, name, unused) {
        if (classify_name(repo, name) != NAME_SIDE_FILE || !names_projector(repo, name)) continue;
        int ranks[N_TOWER_RANKS], i = 0;
        rank_tower(ranks, name, model);
        /* A file in another folder is another model's, unless that folder is for vision files. */
        if (ranks[0] == INT_MAX && !starts_with_word(name, "mmproj")) continue;
        while (i < N_TOWER_RANKS && ranks[i] == best_ranks[i]) i++;
        if (best && !(i < N_TOWER_RANKS ? ranks[i] < best_ranks[i] : is_plainer(name, best)))
            continue;
        best = name;
        memcpy(best_ranks, ranks, sizeof(ranks));
    }
    return best;
}

/* Messages */

void qn_hub_name_ggufs(const Repo *repo, bool side_files, char *list, size_t capacity) {
    const NameClass worst = worst_allowed(repo);
    const char *name;
    json_t *unused;
    size_t length = 0;
    *list = '\0';
    json_object_foreach(repo->files, name, unused) {
        const NameClass class = classify_name(repo, name);
        if (class == NAME_OTHER || side_files != (class > worst)) continue;
        if (side_files && repo->type && !names_type(name, repo->type)) continue;
        if (length < capacity) length += snprintf(list + length, capacity - length, " %s", name);
    }
}

/* Headers */

static const char *kind_by_keys(const Gguf *gguf) {
    static const struct {
        const char *key, *pattern, *kind;
    } marks[] = {
        {"general.type", "adapter", "an adapter"},
        {"general.type", "imatrix", "an importance matrix"},
        {"general.type", "mmproj", "a projector"},
        {"general.architecture", "clip", "a projector"},
        {"general.architecture", "controlvector", "a control vector"},
        {"general.architecture", "eagle*", "a drafter"},
        {"general.architecture", "*dflash*", "a drafter"},
        {"general.architecture", "*dspark*", "a drafter"},
        {"general.architecture", "*[-_]assistant", "a drafter"},
        {"general.architecture", "*[-_]mtp", "a drafter"},
    };
    for (size_t i = 0; i < COUNT(marks); i++) {
        Text text;
        char value[64];
        if (!qn_gguf_text(qn_gguf_key(gguf, marks[i].key), 0, &text)) continue;
        snprintf(value, sizeof(value), "%.*s", (int)MIN(text.size, sizeof(value) - 1), text.data);
        if (matches(marks[i].pattern, value)) return marks[i].kind;
    }
    return NULL;
}

/* A prediction head has its model's architecture, and only the layers after the model's own. */
static const char *kind_by_tensors(const Gguf *gguf) {
    if (!gguf->n_tensors) return "a vocabulary alone";
    bool has_layers = false;
    for (size_t i = 0; i < gguf->n_tensors; i++) {
        const int layer = qn_tensor_layer(gguf->tensors[i].name);
        if (!layer) return NULL;
        has_layers |= layer > 0;
    }
    return has_layers ? "a drafter" : NULL;
}

/* A file that does not open is left to its reader, which will say why. */
const char *qn_hub_side_kind(const char *path, bool vocab_only) {
    Gguf gguf;
    const bool has_tensors = !vocab_only && !qn_gguf_open(&gguf, path, NULL);
    if (!has_tensors && qn_gguf_open_keys(&gguf, path, NULL)) return NULL;
    const char *kind = kind_by_keys(&gguf);
    if (!kind && has_tensors) kind = kind_by_tensors(&gguf);
    qn_gguf_close(&gguf);
    return kind;
}
