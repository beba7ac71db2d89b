/* The flags of a vision tower, and finding the one that goes with a model. */
#pragma once

#include "common/flags.h"
#include "model/source/source.h"
#include "vision/vision.h"

/* -mm, --no-mmproj, --no-mmproj-offload, --image-min-tokens, --image-max-tokens */
extern const Option vision_options[];

/* Checks them, and returns an exit status. */
int check_vision_usage(void);

/* The file of -mm, or NULL. */
const char *named_tower(void);

/* Opens the file of -mm, or else a checkpoint folder's own tower, or else the vision file beside
 * the model of -hf. It reads no weights. *tower is NULL if there is none, or with --no-mmproj. */
QuernStatus find_tower(Source **tower, const char *model_path, QuernError *err);

/* False if that is sure to find none. It fetches nothing. */
bool may_have_tower(const char *model_path);

/* The error for a picture when there is no tower, with a hint. */
QuernStatus lacks_tower(const char *model_path, QuernError *err);

/* For qn_vision_open(). The tower runs where the model does, unless --no-mmproj-offload is given.
 */
VisionParams vision_params(void);

/* Warns if --image-min-tokens or --image-max-tokens cannot change such tiles. */
void warn_of_idle_bounds(const Tiling *tiling);
