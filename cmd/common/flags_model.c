#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/pool.h"
#include "common/fetch.h"
#include "common/flags.h"
#include "model/source/source.h"

static const char *model_path, *hub_spec;
const char *flag_hub_file;
static char *fetched_path, *token;
static bool offline;
int32_t flag_threads;

/* Anyone on the machine can list a process's arguments, so the token does not stay among them. */
static QuernStatus take_token(void *target, const char *value, QuernError *err) {
    free(*(char **)target);
    *(char **)target = strdup(value); /* lasts until the tool ends */
    memset((char *)value, '*', strlen(value));
    return *(char **)target ? QUERN_OK : FAIL_MEMORY(err);
}

const Option hub_options[] = {
    {.names = "-hff --hf-file",
     .value = "FILE",
     OPT_STRING(&flag_hub_file),
     .help = "the file that -hf takes from the repository, in the place of a type"},
    {.names = "-hft --hf-token",
     .value = "TOKEN",
     OPT_CALL(take_token, &token),
     .help = "the token for the hub; HF_TOKEN keeps it out of the shell's history"},
    {.names = "--offline", OPT_SET(&offline), .help = "let -hf use only the cache"},
    {0},
};

const Option model_options[] = {
    {.names = "-m --model",
     .value = "PATH",
     OPT_STRING(&model_path),
     .complete = COMPLETE_GGUF,
     .help = "the model: a GGUF file or a checkpoint folder"},
    {.names = "-hf -hfr --hf-repo",
     .value = "REPO[:TYPE]",
     OPT_STRING(&hub_spec),
     .help = "fetch the model from the Hugging Face hub into its standard cache"},
    {.group = hub_options},
    {0},
};

const Option thread_options[] = {
    {.names = "-t --threads",
     .value = "N",
     OPT_INT(&flag_threads, -1, MAX_THREADS),
     .help = "threads (default: the physical cores that this process may use)"},
    {0},
};

int thread_count(void) {
    return flag_threads > 0 ? flag_threads : qn_default_threads();
}

static void show_download(void *user, const char *file, uint64_t done, uint64_t total) {
    (void)user;
    progress_show(file, (double)done, (double)total);
}

static void show_warning(void *user, const char *message) {
    (void)user;
    report_warning("%s", message);
}

/* Opening reads the settings first, and missing weights are a failure of another kind. */
QuernStatus vet_checkpoint(void *user, const char *folder, QuernError *err) {
    (void)user;
    Source *source;
    const QuernStatus status = qn_source_open(&source, folder, 0, err);
    if (!status) qn_source_close(source);
    return status == QUERN_ERR_UNSUPPORTED ? status : QUERN_OK;
}

int fetch_model(char **path, const char *spec, bool vocab_only) {
    return fetch_model_as(path, spec, (HubParams){.vocab_only = vocab_only, .vet = vet_checkpoint});
}

int fetch_model_file(char **path, const char *spec, const char *file) {
    return fetch_model_as(path, spec, (HubParams){.file = file, .vet = vet_checkpoint});
}

static QuernStatus fetch(char **path, const char *spec, HubParams params, QuernError *err) {
    params.progress = show_download;
    params.warn = show_warning;
    params.offline = offline;
    params.token = token;
    const QuernStatus status = qn_hub_fetch(path, spec, &params, err);
    progress_clear();
    return status;
}

static QuernStatus fetch_side_file(char **path, HubParams params, QuernError *err) {
    *path = NULL;
    if (!hub_spec) return QUERN_OK;
    params.kind = HUB_GGUF;
    params.file = flag_hub_file;
    TRY(fetch(path, hub_spec, params, err));
    if (**path) return QUERN_OK;
    free(*path);
    *path = NULL;
    return QUERN_OK;
}

QuernStatus fetch_model_head(char **path, QuernError *err) {
    return fetch_side_file(path, (HubParams){.head = true}, err);
}

QuernStatus fetch_model_tower(char **path, QuernError *err) {
    return fetch_side_file(path, (HubParams){.tower = true}, err);
}

int fetch_model_as(char **path, const char *spec, HubParams params) {
    QuernError err;
    const QuernStatus status = fetch(path, spec, params, &err);
    if (status == QUERN_ERR_ARGUMENT) return report_usage_error(&err);
    return status ? report_error(&err) : EXIT_OK;
}

/* OWNER/NAME, where no such folder as OWNER is at hand. It leaves the cause in errno. */
static bool looks_like_repo(const char *path) {
    char owner[64], name[128], rest;
    return sscanf(path, "%63[-_0-9A-Za-z]/%127[^/]%c", owner, name, &rest) == 2 &&
           !strstr(name, ".gguf") && access(owner, F_OK);
}

int find_model(const char **path, bool vocab_only) {
    return find_model_as(path, (HubParams){.vocab_only = vocab_only, .vet = vet_checkpoint});
}

int find_model_as(const char **path, HubParams params) {
    if (model_path && hub_spec) return report_usage("-m and -hf: give only one of them");
    if (!model_path && !hub_spec) return report_usage("no model: give -m PATH or -hf REPO");
    if (flag_hub_file && !hub_spec) return report_usage("-hff: needs -hf REPO");
    if (model_path && looks_like_repo(model_path)) {
        QuernError err;
        qn_error_set_errno(&err, "%s", model_path);
        qn_error_hint(&err, "for a model on the hub, use -hf %s", model_path);
        return report_error(&err);
    }
    params.file = flag_hub_file;
    const int status = hub_spec ? fetch_model_as(&fetched_path, hub_spec, params) : EXIT_OK;
    *path = hub_spec ? fetched_path : model_path;
    return status;
}
