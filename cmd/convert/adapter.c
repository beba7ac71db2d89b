/* Finding the base model of a PEFT folder. */
#include <stdlib.h>
#include <unistd.h>

#include "common/fetch.h"
#include "common/flags.h"
#include "convert/convert.h"
#include "format/json.h"
#include "format/safetensors.h"
#include "model/source/peft.h"

static bool folder_has(const char *folder, const char *name) {
    char path[PATH_MAX];
    return !qn_path(path, NULL, "%s/%s", folder, name) && !access(path, F_OK);
}

bool is_peft_folder(const char *folder) {
    return folder_has(folder, PEFT_CONFIG_NAME) && !folder_has(folder, SAFE_SINGLE_NAME) &&
           !folder_has(folder, SAFE_INDEX_NAME);
}

static int open_base(Source **base, const char *path) {
    QuernError err;
    return qn_source_base(base, path, &err) ? report_error(&err) : EXIT_OK;
}

static int fetch_base(Source **base, const char *id) {
    char *path = NULL;
    int status = fetch_model_as(&path, id, (HubParams){.kind = HUB_CHECKPOINT, .vocab_only = true});
    if (!status) status = open_base(base, path);
    free(path);
    return status;
}

static bool names_repository(const char *id) {
    char owner[128], name[128], rest;
    return sscanf(id, "%127[-_0-9A-Za-z]/%127[-_.0-9A-Za-z]%c", owner, name, &rest) == 2;
}

static int find_base(Source **base, const char *folder) {
    QuernError err;
    json_auto_t *config = NULL;
    if (qn_json_load_optional(&config, folder, PEFT_CONFIG_NAME, &err)) return report_error(&err);
    const char *id = json_string_value(json_object_get(config, "base_model_name_or_path"));
    if (id && *id && folder_has(id, "config.json")) return open_base(base, id);
    if (id && names_repository(id)) return fetch_base(base, id);
    qn_error_set(&err, QUERN_ERR_IO,
                 "%s/" PEFT_CONFIG_NAME
                 ": base_model_name_or_path: '%.200s' is neither a checkpoint "
                 "folder nor OWNER/NAME",
                 folder, id ? id : "");
    qn_error_hint(&err, "name the base model with --base DIR or --base-model-id REPO");
    return report_error(&err);
}

int open_adapter(Source **adapter, Source **base_model, const char *folder, const char *base,
                 const char *base_id) {
    QuernError err;
    const int status = base_id ? fetch_base(base_model, base_id)
                       : base  ? open_base(base_model, base)
                               : find_base(base_model, folder);
    if (status) return status;
    return qn_source_peft(adapter, folder, *base_model, &err) ? report_error(&err) : EXIT_OK;
}
