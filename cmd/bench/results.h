/* The fields of a row that hold a speed, and the most that the machine could give. */
#pragma once

#include "harness/cost.h"
#include "harness/row.h"

/* Takes the nanoseconds of each repetition, and turns them into speeds as it goes. */
void note_samples(Row *row, double *samples, size_t n, int tokens);

/* Follows that, given what so many tokens cost. */
void note_ceiling(Row *row, const Cost *cost, DeviceLimits limits, int tokens);
