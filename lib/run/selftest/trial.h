/* Runs the brief cases on a device, and gives up on one that hangs. */
#pragma once

#include "run/choose.h"
#include "run/selftest/verdict.h"

/* Returns an outcome and why. It is UNTESTED if the trouble was not the device's fault, as with a
 * lack of memory. One trial runs at a time, and none after one has hung. `show` may be NULL. */
TestVerdict qn_trial_run(const DeviceInfo *device, TestProgress *show);

/* If so, a thread is stuck in a driver, and any call to one may block. */
bool qn_trial_has_hung(void);
