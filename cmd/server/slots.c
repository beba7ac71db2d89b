/* /slots: what each holds, and keeping that in files. */
#include <ctype.h>
#include <sys/stat.h>
#include <unistd.h>

#include "key_folders.h"
#include "server.h"

QuernStatus get_slots(Request *r, QuernError *err) {
    if (flags.hides_slots) return REFUSE(r, 501, err, "/slots: is turned off by --no-slots");
    TRY(need_decoder(r, err));
    SlotState slots[MAX_SLOTS];
    qn_scheduler_slots(server.scheduler, r->key, slots);
    bool full = true;
    for (int i = 0; i < server.info.slots; i++) full &= slots[i].busy;
    const char *strict = query_value(r, "fail_on_no_slot");
    if (full && strict && strcmp(strict, "0") != 0) return REFUSE(r, 503, err, "no slot is free");

    json_t *list = json_array();
    for (int i = 0; i < server.info.slots; i++)
        list_add(&list,
                 json_pack("{si si sb si si s[{si}]}", "id", i, "n_ctx", server.info.max_tokens,
                           "is_processing", slots[i].busy, "n_cached", slots[i].n_cached,
                           "n_prompt_tokens", slots[i].n_prompt, "next_token", "n_decoded",
                           slots[i].n_predicted));
    return reply_json(r, list, err);
}

static bool is_plain_name(Text name) {
    for (size_t i = 0; i < name.size; i++)
        if (iscntrl((uint8_t)name.data[i]) || name.data[i] == '/' || name.data[i] == '\\')
            return false;
    return name.size && name.size <= 200 && *name.data != '.';
}

static QuernStatus read_name(Text *name, Request *r, QuernError *err) {
    if (!flags.slot_folder) return REFUSE(r, 501, err, "slot files: need --slot-save-path");
    Fields f = {.json = r->json, .err = err};
    field_is_needed(&f, "filename");
    if (get_text(&f, "filename", name) && !is_plain_name(*name))
        field_fails(&f, "filename", "must have 1 to 200 bytes, with no slash or leading dot");
    return f.status;
}

/* Only plain files count: a link could lead out of the folder, and a pipe would block. */
static QuernStatus look_in(const char *folder, const char *name, char *path, bool *exists,
                           QuernError *err) {
    TRY(qn_path(path, err, "%s/%s", folder, name));
    struct stat info;
    *exists = !lstat(path, &info);
    if (!*exists || S_ISREG(info.st_mode)) return QUERN_OK;
    return FAIL(err, QUERN_ERR_ARGUMENT, "%s: is not a plain file", name);
}

static QuernStatus still_wanted(void *request, QuernError *err) {
    return check_wanted(request, err);
}

static SlotAction action_on(int32_t slot, Request *r, const char *path) {
    return (SlotAction){slot, r->key, path, still_wanted, r};
}

static QuernStatus save(Request *r, int32_t slot, const char *name, SlotReport *report,
                        QuernError *err) {
    char own[PATH_MAX], path[PATH_MAX];
    const bool keyed = access_key_count(&flags.access);
    bool exists;
    if (keyed) TRY(key_folder(own, r->key, true, err));
    TRY(look_in(keyed ? own : flags.slot_folder, name, path, &exists, err));
    const SlotAction action = action_on(slot, r, path);
    return qn_slot_save(server.scheduler, &action, report, err);
}

/* Moves a file to its key's folder, where it stays that key's when others are added. In a folder
 * that cannot be written it is left. */
static void claim(const char *path, const char *name, int32_t key) {
    char own[PATH_MAX], target[PATH_MAX];
    if (key_folder(own, key, true, NULL) || qn_path(target, NULL, "%s/%s", own, name)) return;
    if (access(target, F_OK) && !rename(path, target)) chmod(target, 0600);
}

static QuernStatus restore(Request *r, int32_t slot, const char *name, SlotReport *report,
                           QuernError *err) {
    char own[PATH_MAX] = "", path[PATH_MAX];
    const size_t n_keys = access_key_count(&flags.access);
    bool is_own = false, is_shared = false;
    if (n_keys) TRY(key_folder(own, r->key, false, err));
    if (*own) TRY(look_in(own, name, path, &is_own, err));

    /* Nothing says whose a file outside the keys' folders is, unless there is only one user. */
    if (!is_own && n_keys <= 1) TRY(look_in(flags.slot_folder, name, path, &is_shared, err));
    if (!is_own && !is_shared)
        return REFUSE(r, 404, err, "%s: there is no such file%s", name,
                      n_keys > 1 ? " in this key's folder" : "");
    const SlotAction action = action_on(slot, r, path);
    TRY(qn_slot_restore(server.scheduler, &action, report, err));
    if (n_keys && is_shared) claim(path, name, r->key);
    return QUERN_OK;
}

static QuernStatus move_cache(Request *r, int32_t slot, bool saving, QuernError *err) {
    Text name = TEXT("");
    SlotReport report = {0};
    TRY(read_name(&name, r, err));
    TRY(scheduled(r, (saving ? save : restore)(r, slot, name.data, &report, err)));
    /* clang-format off */
    return reply_json(r, json_pack("{si ss si sI s{sf}}",
        "id_slot", slot,
        "filename", name.data,
        saving ? "n_saved" : "n_restored", report.n_tokens,
        saving ? "n_written" : "n_read", (json_int_t)report.n_bytes,
        "timings", saving ? "save_ms" : "restore_ms", 1e3 * report.seconds), err);
    /* clang-format on */
}

QuernStatus post_slot(Request *r, QuernError *err) {
    enum { SAVE, RESTORE, ERASE };
    TRY(need_decoder(r, err));
    const char *word = query_value(r, "action");
    int64_t slot;
    int32_t action;
    if (parse_integer(r->tail, 0, server.info.slots - 1, &slot, err)) {
        qn_error_prefix(err, "slot");
        return QUERN_ERR_ARGUMENT;
    }
    if (parse_choice(word ? word : "", CHOICES("save", "restore", "erase"), &action, err)) {
        qn_error_prefix(err, "action");
        return QUERN_ERR_ARGUMENT;
    }
    if (action != ERASE) return move_cache(r, (int32_t)slot, action == SAVE, err);
    SlotReport report;
    const SlotAction erasure = action_on((int32_t)slot, r, NULL);
    TRY(scheduled(r, qn_slot_erase(server.scheduler, &erasure, &report, err)));
    return reply_json(r, json_pack("{si si}", "id_slot", (int)slot, "n_erased", report.n_tokens),
                      err);
}
