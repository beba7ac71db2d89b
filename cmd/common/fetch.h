/* -m and -hf, for a tool that wants something other than any model that can run. */
#pragma once

#include "hub/hub.h"

/* As find_model() and fetch_model(). They fill in the progress and the warnings. */
int find_model_as(const char **path, HubParams params);
int fetch_model_as(char **path, const char *spec, HubParams params);

/* Sets *path, which the caller frees, to the prediction head beside the model of -hf, or to NULL.
 */
QuernStatus fetch_model_head(char **path, QuernError *err);

/* Likewise for its vision file. */
QuernStatus fetch_model_tower(char **path, QuernError *err);

/* Refuses a checkpoint whose settings quern cannot honour. Its weights need not be there. */
QuernStatus vet_checkpoint(void *user, const char *folder, QuernError *err);
