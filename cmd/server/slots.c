/* /slots: what each holds, and keeping that in files. */
#include <ctype.h>
#include <sys/stat.h>

#include "server.h"

QuernStatus get_slots(Request *r, QuernError *err) {
    if (flags.hides_slots) return REFUSE(r, 501, err, "/slots: is turned off by --no-slots");
    TRY(need_decoder(r, err));
    SlotState slots[MAX_SLOTS];
    qn_scheduler_slots(server.scheduler, slots);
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

/* Only plain files count: a link could lead out of the folder, and a pipe would block. */
static QuernStatus find_file(char *path, Text *name, Request *r, bool saving, QuernError *err) {
    if (!flags.slot_folder) return REFUSE(r, 501, err, "slot files: need --slot-save-path");
    Fields f = {.json = r->json, .err = err};
    field_is_needed(&f, "filename");
    if (get_text(&f, "filename", name) && !is_plain_name(*name))
        field_fails(&f, "filename", "must have 1 to 200 bytes, with no slash or leading dot");
    TRY(f.status);
    TRY(qn_path(path, err, "%s/%s", flags.slot_folder, name->data));
    struct stat info;
    if (lstat(path, &info) != 0)
        return saving ? QUERN_OK : REFUSE(r, 404, err, "%s: there is no such file", name->data);
    if (S_ISREG(info.st_mode)) return QUERN_OK;
    return FAIL(err, QUERN_ERR_ARGUMENT, "%s: is not a plain file", name->data);
}

static QuernStatus still_wanted(void *request, QuernError *err) {
    return check_wanted(request, err);
}

static QuernStatus move_cache(Request *r, int32_t slot, bool saving, QuernError *err) {
    char path[PATH_MAX];
    Text name = TEXT("");
    SlotReport report;
    TRY(find_file(path, &name, r, saving, err));
    TRY(scheduled(r, (saving ? qn_slot_save : qn_slot_restore)(
                         server.scheduler, slot, path, &(Waiter){still_wanted, r}, &report, err)));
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
    TRY(scheduled(r, qn_slot_erase(server.scheduler, (int32_t)slot, &(Waiter){still_wanted, r},
                                   &report, err)));
    return reply_json(r, json_pack("{si si}", "id_slot", (int)slot, "n_erased", report.n_tokens),
                      err);
}
