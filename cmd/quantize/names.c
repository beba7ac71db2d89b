/* The names that the help, the completions and the hints offer, from the library's tables. */
#include <stdio.h>
#include <string.h>

#include "quantize/job.h"

Names names;

static void list_type(const WeightType *type) {
    if (!type || !type->encode) return;
    const char **at = names.types;
    while (*at && *at != type->name) at++;
    *at = type->name;
}

static void list_presets(bool quantized, size_t *count) {
    for (const Preset *p = qn_presets; p->name && *count < MAX_PRESETS; p++)
        if ((qn_type(p->base)->unpack != NULL) == quantized) names.presets[(*count)++] = p->name;
}

void list_names(void) {
    for (const Preset *p = qn_presets; p->name; p++) list_type(qn_preset_namesake(p));
    for (int id = 0; id < N_TYPE_IDS; id++) list_type(qn_type(id));

    size_t count = 0;
    list_presets(true, &count);
    list_presets(false, &count);
    names.presets[count] = "COPY";
    for (size_t i = 0; i <= count; i++) {
        const size_t used = strlen(names.phrase);
        const char *before = i == count ? " or " : ", ";
        snprintf(names.phrase + used, sizeof(names.phrase) - used, "%s%s", i ? before : "",
                 names.presets[i]);
    }
}
