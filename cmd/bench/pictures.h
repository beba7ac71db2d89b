/* quern-bench --mmproj: how fast a vision tower reads a picture. */
#pragma once

#include "cli/tool.h"

extern const Option picture_options[];

/* Whether any of those options was given. */
bool pictures_wanted(void);

/* Runs the sweep, and returns the exit status. */
int pictures_run(bool want_limits);

#define PICTURES_HELP                                                                              \
    "With --mmproj or an --image flag, each row cuts a made-up picture into tiles as the model's " \
    "processor would, and encodes them. t/s counts the tokens that the text model gets, over the " \
    "tower's time. With a text model too, the tokens are also read into its context, which gives " \
    "the time to the first token. A checkpoint folder has its own tower, and -hf finds the "       \
    "vision file beside its model."
