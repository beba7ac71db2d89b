/* An adapted weight is W + s B A, so what a family's row does to the rows of W happens to those of
 * B, and what it does to the columns happens to those of A. A weight that the checkpoint transposes
 * needs nothing: A always takes the inputs. */
#include "model/source/peft.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "model/source/checkpoint.h"
#include "model/source/maker.h"
#include "model/source/origin.h"
#include "model/source/peft_config.h"

#define WRAPPER "base_model.model." /* what peft puts before the base model's names */

enum { NAME_SIZE = 3 * CHECKPOINT_NAME_SIZE };

typedef struct Peft {
    const Hyper *h;
    const Source *model;
    Gguf *gguf;
    PeftConfig config;
    Safetensors set;
    bool *claimed; /* for each of the set's tensors */
    float alpha;   /* the GGUF's */
} Peft;

/* The pair of one module: a matrix, one expert, or a stack of them all. */
typedef struct Module {
    const SafeTensor *a, *b; /* NULL if it is not adapted */
    int64_t rank, n_stacked, stored_rows;
    uint64_t flags; /* those of the row's that apply to it */
    double alpha;   /* its scale times its rank */
} Module;

/* Finding tensors by name */

static const SafeTensor *find(const Peft *p, const char *module, const char *ending) {
    char name[NAME_SIZE];
    for (int i = 0;; i++) {
        const Text prefix = qn_spelling(p->h->family->prefix, i);
        snprintf(name, sizeof(name), WRAPPER "%.*s%s%s", (int)prefix.size,
                 prefix.data ? prefix.data : "", module, ending);
        const SafeTensor *t = qn_safetensors_find(&p->set, name);
        if (!t) t = qn_safetensors_find(&p->set, name + strlen(WRAPPER));
        if (t || !prefix.data) return t;
    }
}

static QuernStatus claim(Peft *p, const SafeTensor *t, int64_t rows, int64_t cols,
                         QuernError *err) {
    p->claimed[t - p->set.tensors] = true;
    TRY(qn_safetensors_usable(t, err));
    return qn_check_shape(t->name, t->n_dims, t->shape, 2, (int64_t[]){rows, cols}, err);
}

/* What the base model calls the module that a tensor was found under, with `more` after it. */
static void name_in_base(char name[NAME_SIZE], const SafeTensor *t, const char *ending,
                         const char *more) {
    const char *start = t->name;
    if (text_starts(text_of(start), TEXT(WRAPPER))) start += strlen(WRAPPER);
    snprintf(name, NAME_SIZE, "%.*s%s", (int)(strlen(start) - strlen(ending)), start, more);
}

/* A stack of experts is a parameter, and its pair is saved under the name of the module that has
 * it. With both stacks adapted, the wrapper of down_proj holds that of gate_up_proj. */
static void find_stack(const Peft *p, char *module, Module *m, char key[NAME_SIZE]) {
    char parameter[CHECKPOINT_NAME_SIZE], *dot = strrchr(module, '.');
    snprintf(parameter, sizeof(parameter), "%s", dot);
    *dot = '\0';
    const bool is_inner =
        strcmp(parameter, ".down_proj") != 0 && find(p, module, ".base_layer.lora_A.weight");
    const char *ending = is_inner ? ".base_layer.lora_A.weight" : ".lora_A.weight";
    const SafeTensor *a = find(p, module, ending);
    if (!a) return;
    name_in_base(key, a, ending, parameter);
    if (!qn_peft_targets_parameter(&p->config, key)) return;
    m->a = a;
    m->b = find(p, module, is_inner ? ".base_layer.lora_B.weight" : ".lora_B.weight");
}

static void find_matrix(const Peft *p, const char *module, bool is_table, Module *m,
                        char key[NAME_SIZE]) {
    const char *ending = is_table ? ".lora_embedding_A" : ".lora_A.weight";
    m->a = find(p, module, ending);
    m->b = find(p, module, is_table ? ".lora_embedding_B" : ".lora_B.weight");
    if (!m->a) return;
    name_in_base(key, m->a, ending, ".weight"); /* a router is adapted as a parameter */
    if (!qn_peft_targets_parameter(&p->config, key)) name_in_base(key, m->a, ending, "");
}

static void spell_module(char module[CHECKPOINT_NAME_SIZE], Text pattern, int layer, int expert) {
    qn_spell_name(module, CHECKPOINT_NAME_SIZE, pattern, layer, expert, (const char *[]){"", ""});
}

static QuernStatus claim_module(Peft *p, const Slot *slot, Text pattern, int expert, Module *m,
                                QuernError *err) {
    char module[CHECKPOINT_NAME_SIZE], key[NAME_SIZE];
    const bool is_table = slot->row->role == TOKEN_EMBD;
    const int64_t cols = slot->dims[0], rows = slot->dims[1];
    *m = (Module){.n_stacked = 1, .stored_rows = rows, .flags = slot->row->flags};
    if (slot->row->stored_rows) m->stored_rows = hyper_int(p->h, slot->row->stored_rows);
    spell_module(module, pattern, slot->layer, expert);
    const bool is_one_expert = memchr(pattern.data, '@', pattern.size);
    if (is_one_expert) m->flags &= ~(FIRST_OF_TWO | SECOND_OF_TWO | BY_TURNS);
    if (m->flags & (FIRST_OF_TWO | SECOND_OF_TWO)) m->stored_rows *= 2;
    if (m->flags & BY_HEADS) {
        m->stored_rows = slot->dims[2] * hyper_int(p->h, slot->row->stored_rows);
        find_matrix(p, module, false, m, key);
    } else if (slot->n_dims == 3 && !is_one_expert) {
        m->n_stacked = slot->dims[2];
        find_stack(p, module, m, key);
    } else {
        find_matrix(p, module, is_table, m, key);
    }
    if (!m->a && !m->b) return QUERN_OK;
    if (!m->a || !m->b)
        return FAIL(err, QUERN_ERR_FORMAT, "%s: the other half of its pair is missing",
                    (m->a ? m->a : m->b)->name);

    double rank;
    TRY(qn_peft_rank_and_alpha(&p->config, key, &rank, &m->alpha, err));
    if (rank < 1 || rank != floor(rank))
        return FAIL(err, QUERN_ERR_FORMAT, "%s: %g is not a rank", key, rank);
    m->rank = (int64_t)rank;
    if (p->config.rank_stabilized) m->alpha *= sqrt(rank);
    const bool takes_rows = is_table || (m->flags & BY_HEADS && m->flags & TRANSPOSED);
    TRY(claim(p, m->a, m->rank * m->n_stacked, takes_rows ? rows : cols, err));
    return claim(p, m->b, is_table ? cols : m->stored_rows, m->rank * m->n_stacked, err);
}

/* Laying out a pair */

static float value_at(const SafeTensor *t, int64_t row, int64_t col) {
    float value;
    qn_decode(t->type, &value, t->data + type_bytes(t->type, row * t->shape[1] + col), 1);
    return value;
}

/* A GGUF has one alpha, and one rank for all of a stack, so B makes up for a module's own. */
static float correction(const Peft *p, const Module *m, int64_t rank) {
    return (float)m->alpha / p->alpha * ((float)rank / (float)m->rank);
}

static void fill_table(const Peft *p, const Slot *slot, const Module *m, float *a, float *b) {
    const float factor = correction(p, m, m->rank);
    for (int64_t k = 0; k < m->rank; k++) {
        for (int64_t row = 0; row < slot->dims[1]; row++)
            a[row * m->rank + k] = value_at(m->a, k, row);
        for (int64_t col = 0; col < slot->dims[0]; col++)
            b[col * m->rank + k] = factor * value_at(m->b, col, k);
    }
}

/* In a stack, A has each expert's rows together, and B has their columns by turns. */
static void fill_matrix(const Peft *p, const Slot *slot, const Module *m, int64_t in_stack,
                        int64_t rank, float *a, float *b) {
    const int64_t cols = slot->dims[0], rows = slot->dims[1];
    const Origin origin = {.row = slot->row, .rows = rows, .flags = m->flags};
    const float factor = correction(p, m, rank) * qn_origin_factor(p->h, slot);
    for (int64_t k = 0; k < m->rank; k++)
        for (int64_t col = 0; col < cols; col++)
            a[k * cols + col] =
                value_at(m->a, in_stack * m->rank + k, qn_origin_col(&origin, p->h, col));
    for (int64_t row = 0; row < rows; row++) {
        const int64_t stored = qn_origin_row(&origin, p->h, row);
        for (int64_t k = 0; k < m->rank; k++)
            b[row * rank + k] = factor * value_at(m->b, stored, k * m->n_stacked + in_stack);
    }
}

/* Each head has all of A and its own rows of B. Where its matrix is transposed, they trade places.
 */
static void fill_head(const Peft *p, const Slot *slot, const Module *m, int64_t head, float *a,
                      float *b) {
    const int64_t cols = slot->dims[0], rows = slot->dims[1];
    const int64_t first = head * (m->stored_rows / slot->dims[2]);
    const Origin origin = {.row = slot->row, .rows = rows, .flags = m->flags};
    const bool transposed = m->flags & TRANSPOSED;
    const float factor = correction(p, m, m->rank);
    for (int64_t k = 0; k < m->rank; k++) {
        for (int64_t col = 0; col < cols; col++)
            a[k * cols + col] =
                transposed ? value_at(m->b, first + col, k) : value_at(m->a, k, col);
        for (int64_t row = 0; row < rows; row++) {
            const int64_t stored = qn_origin_row(&origin, p->h, row);
            b[row * m->rank + k] = factor * (transposed ? value_at(m->a, k, stored)
                                                        : value_at(m->b, first + stored, k));
        }
    }
}

/* Readers give up the pages of a tensor that has `data`. Shared pages keep their contents through
 * that, as a file's do. They start as zeros. */
static QuernStatus add_half(Peft *p, const Slot *slot, char letter, int64_t cols, int64_t rows,
                            float **values, QuernError *err) {
    char name[NAME_SIZE];
    snprintf(name, sizeof(name), "%s.lora_%c", slot->name, letter);
    TRY(qn_gguf_add_tensor(p->gguf, name, qn_type(TYPE_F32), MAX(2, slot->n_dims),
                           (int64_t[]){cols, rows, slot->dims[2]}, err));
    GgufTensor *t = &p->gguf->tensors[p->gguf->n_tensors - 1];
    *values = mmap(NULL, t->size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (*values == MAP_FAILED) return FAIL_MEMORY(err);
    t->data = (const uint8_t *)*values;
    return QUERN_OK;
}

static bool output_is_tied(const Peft *p) {
    const Gguf *model = qn_source_gguf(p->model);
    if (model->n_tensors) return !qn_gguf_tensor(model, "output.weight");
    for (Slot slot = {0}; qn_next_slot(p->h, &slot) && slot.layer < 0;)
        if (slot.row->role == OUTPUT) return slot.optional && p->h->config.tied;
    return false;
}

static QuernStatus add_pair(Peft *p, const Slot *slot, const Module *modules, int n_modules,
                            int64_t rank, QuernError *err) {
    const int64_t cols = slot->dims[0], rows = slot->dims[1];
    const bool is_table = slot->row->role == TOKEN_EMBD;
    if ((slot->row->role == OUTPUT || (is_table && p->config.ties_adapters)) && output_is_tied(p))
        return FAIL(err, QUERN_ERR_UNSUPPORTED,
                    "%s: the model's output is tied to its embeddings, and cannot be adapted",
                    is_table ? "ensure_weight_tying" : modules->a->name);
    float *a, *b;
    TRY(add_half(p, slot, 'a', is_table ? rank : cols, is_table ? rows : rank, &a, err));
    TRY(add_half(p, slot, 'b', rank, is_table ? cols : rows, &b, err));
    if (is_table) fill_table(p, slot, modules, a, b);
    for (int64_t e = 0; !is_table && e < slot->dims[2]; e++) {
        const Module *m = &modules[e % n_modules];
        if (m->flags & BY_HEADS)
            fill_head(p, slot, m, e, a + e * rank * cols, b + e * rows * rank);
        else if (m->a)
            fill_matrix(p, slot, m, e / n_modules, rank, a + e * rank * cols, b + e * rows * rank);
    }
    return QUERN_OK;
}

/* Takes the first spelling that the adapter has, if it has any. */
static QuernStatus add_slot(Peft *p, const Slot *slot, QuernError *err) {
    Module modules[MAX_EXPERTS];
    Text pattern;
    for (int i = 0; (pattern = qn_spelling(slot->row->checkpoint_name, i)).data; i++) {
        const int n_modules = memchr(pattern.data, '@', pattern.size) ? (int)slot->dims[2] : 1;
        int64_t rank = 0;
        for (int e = 0; e < n_modules; e++) {
            TRY(claim_module(p, slot, pattern, e, &modules[e], err));
            rank = MAX(rank, modules[e].rank);
        }
        if (rank) return add_pair(p, slot, modules, n_modules, rank, err);
    }
    return QUERN_OK;
}

/* Saved embeddings */

/* Whether each row of the model's tensor could be a rounding of the saved one. `room` holds three
 * rows of floats. */
static bool same_rows(const Source *model, const GgufTensor *base, const SafeTensor *saved,
                      float *room) {
    const int64_t cols = base->dims[0];
    const double tolerance = base->type->block_values == 1 ? 1e-4 : 0.5, f16_underflow = 1e-14;
    const size_t row_size = type_bytes(saved->type, cols);
    float *ours = room, *theirs = room + cols, *stored = room + 2 * cols;
    for (int64_t row = 0; row < base->dims[1]; row++) {
        qn_source_read(model, base, row, 1, stored);
        qn_decode(base->type, ours, stored, cols);
        qn_decode(saved->type, theirs, saved->data + row * row_size, cols);
        if (row % 256 == 255)
            qn_release_behind(saved->data, (row - 255) * row_size, 256 * row_size);
        double error = 0, size = 0;
        for (int64_t i = 0; i < cols; i++) {
            error += (double)(ours[i] - theirs[i]) * (ours[i] - theirs[i]);
            size += (double)theirs[i] * theirs[i];
        }
        if (!(error <= tolerance * size + f16_underflow * (double)cols)) return false;
    }
    return true;
}

/* Beside an adapter of the embeddings or the output, peft saves the weight itself, and loads it
 * over the model's. That changes nothing if it is still the model's own. */
static QuernStatus claim_copy(Peft *p, const Slot *slot, QuernError *err) {
    char module[CHECKPOINT_NAME_SIZE];
    spell_module(module, qn_spelling(slot->row->checkpoint_name, 0), -1, 0);
    const Gguf *model = qn_source_gguf(p->model);
    const GgufTensor *base = qn_gguf_tensor(model, slot->name);
    if (!base) base = qn_gguf_tensor(model, "token_embd.weight");
    const SafeTensor *saved = find(p, module, ".base_layer.weight");
    if (!saved && base) saved = find(p, module, ".weight");
    if (!saved) return QUERN_OK;
    TRY(claim(p, saved, slot->dims[1], slot->dims[0], err));
    if (!base) return QUERN_OK;

    TRY(qn_check_shape(base->name, 2, base->dims, 2, slot->dims, err));
    float *room = calloc(4 * slot->dims[0], sizeof(float));
    if (!room) return FAIL_MEMORY(err);
    const bool same = same_rows(p->model, base, saved, room);
    free(room);
    if (same) return QUERN_OK;
    return FAIL(err, QUERN_ERR_UNSUPPORTED,
                "%s: differs from the model's %s, which an adapter cannot replace", saved->name,
                base->name);
}

/* The whole adapter */

static bool is_adaptable(const Slot *slot) {
    const Role role = slot->row->role;
    if (slot->is_bias || role == POSITION_EMBD || role == SEGMENT_EMBD || role == LAYER_EMBD ||
        role == SSM_CONV || role == SSM_A || role == SSM_D || role == SSM_NORM)
        return false;
    if (role == TIME_LERPS || role == TIME_BONUS || role == LERP_UP || role == SPARE_DOWN ||
        role == SPARE_UP)
        return false;
    return slot->n_dims > 1 || role == SHARED_ROUTER;
}

/* peft starts one half of each pair at zero, and training on text alone leaves a tower's so. */
static bool changes_tower(const SafeTensor *t) {
    static const char *const words[] = {"vision", "visual", "connector", "multi_modal_projector"};
    bool is_towers = false;
    for (size_t i = 0; i < COUNT(words); i++) is_towers |= strstr(t->name, words[i]) != NULL;
    if (!is_towers || strstr(t->name, ".lora_A") || strstr(t->name, ".lora_embedding_B"))
        return false;
    for (size_t i = 0; i < t->size; i++)
        if (t->data[i]) return true;
    return false;
}

static QuernStatus add_tensors(Peft *p, QuernError *err) {
    for (Slot slot = {0}; qn_next_slot(p->h, &slot);) {
        if (!is_adaptable(&slot)) continue;
        TRY(add_slot(p, &slot, err));
        if (slot.row->role == TOKEN_EMBD || slot.row->role == OUTPUT)
            TRY(claim_copy(p, &slot, err));
    }
    for (size_t i = 0; i < p->set.n_tensors; i++)
        if (!p->claimed[i] && !qn_checkpoint_ignores(p->h->family, p->set.tensors[i].name))
            return FAIL(err, QUERN_ERR_UNSUPPORTED,
                        "%.200s: not half of a LoRA pair for a matrix of a %s model of %d layers",
                        p->set.tensors[i].name, p->h->family->name, p->h->n_layers);
    if (!p->gguf->n_tensors)
        return FAIL(err, QUERN_ERR_FORMAT, "adapts no weight of the text model");
    for (size_t i = 0; i < p->set.n_tensors; i++)
        if (!p->claimed[i] && changes_tower(&p->set.tensors[i]))
            return qn_gguf_set_bool(p->gguf, LACKS_TOWER_KEY, true, err);
    return QUERN_OK;
}

static QuernStatus set_keys(Peft *p, QuernError *err) {
    const PeftConfig *c = &p->config;
    p->alpha = (float)(c->rank_stabilized ? c->alpha * sqrt(c->rank) : c->alpha);
    if (!isnormal(p->alpha)) p->alpha = 1; /* in a GGUF, 0 stands for a scale of 1 */
    TRY(qn_gguf_set_string(p->gguf, "general.architecture", p->h->family->name, err));
    TRY(qn_gguf_set_string(p->gguf, "general.type", "adapter", err));
    TRY(qn_gguf_set_string(p->gguf, "adapter.type", "lora", err));
    return qn_gguf_set_f32(p->gguf, "adapter.lora.alpha", p->alpha, err);
}

static QuernStatus open_files(Peft *p, Source *source, QuernError *err) {
    char path[PATH_MAX];
    FileId id;
    TRY(qn_path(path, err, "%s/" PEFT_CONFIG_NAME, source->name));
    if (!qn_file_id(&id, path)) {
        qn_error_set_errno(err, "%s", path);
        qn_error_hint(err, "a PEFT folder holds " PEFT_CONFIG_NAME " and " PEFT_WEIGHTS_NAME);
        return QUERN_ERR_IO;
    }
    TRY(qn_source_add_file(source, id, err));
    TRY(qn_peft_config_load(&p->config, path, err));

    const QuernStatus status =
        qn_safetensors_open_file(&p->set, source->name, PEFT_WEIGHTS_NAME, err);
    if (status == QUERN_ERR_IO && !qn_path(path, NULL, "%s/adapter_model.bin", source->name) &&
        !access(path, F_OK)) {
        qn_error_set(err, QUERN_ERR_UNSUPPORTED, "%s: quern reads safetensors, not pickles", path);
        qn_error_hint(err, "load the adapter in peft and call save_pretrained()");
        return QUERN_ERR_UNSUPPORTED;
    }
    TRY(status);
    p->claimed = calloc(p->set.n_tensors + 1, sizeof(bool));
    return p->claimed ? qn_source_add_file(source, p->set.files->id, err) : FAIL_MEMORY(err);
}

typedef struct Owner {
    Maker maker;
    const Gguf *gguf;
} Owner;

static void free_tensors(Maker *maker) {
    const Gguf *gguf = ((Owner *)maker)->gguf;
    for (size_t i = 0; i < gguf->n_tensors; i++)
        if (gguf->tensors[i].data) munmap((void *)gguf->tensors[i].data, gguf->tensors[i].size);
    free(maker);
}

static QuernStatus open_peft(Peft *p, Source *source, QuernError *err) {
    Owner *owner = malloc(sizeof(*owner));
    if (!owner) return FAIL_MEMORY(err);
    *owner = (Owner){.maker = {.free = free_tensors}, .gguf = &source->gguf};
    source->maker = &owner->maker;
    TRY(open_files(p, source, err));
    TRY(set_keys(p, err));
    const QuernStatus status = add_tensors(p, err);
    if (status) qn_error_prefix(err, source->name);
    return status;
}

QuernStatus qn_source_base(Source **base, const char *path, QuernError *err) {
    struct stat info;
    const QuernStatus status = qn_source_open(base, path, 0, err);
    if (!status || status == QUERN_ERR_MEMORY || stat(path, &info) || !S_ISDIR(info.st_mode))
        return status;
    return qn_source_settings(base, path, 0, err);
}

QuernStatus qn_source_peft(Source **source, const char *folder, const Source *model,
                           QuernError *err) {
    Hyper from_keys;
    Peft p = {.h = qn_checkpoint_hyper(model), .model = model};
    *source = NULL;
    if (!p.h) {
        const QuernStatus status = qn_hyper_from_gguf(&from_keys, qn_source_gguf(model), err);
        if (status) qn_error_prefix(err, qn_source_name(model));
        TRY(status);
        p.h = &from_keys;
    }
    TRY(qn_source_new(source, folder, err));
    p.gguf = &(*source)->gguf;
    const QuernStatus status = open_peft(&p, *source, err);
    qn_peft_config_free(&p.config);
    qn_safetensors_close(&p.set);
    free(p.claimed);
    return qn_source_finish(source, status);
}
