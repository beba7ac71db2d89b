/* What the device "auto" means. */
#pragma once

#include "graph/devices.h"

enum { NOTICE_SIZE = 1024 };

/* Shows how far a self-test is, on the thread that waits for it. */
typedef void TestProgress(const char *label, double done, double total);

typedef struct DeviceChoice {
    DeviceInfo device;
    const Backend *backend;
    char notice[NOTICE_SIZE]; /* why a GPU was passed over; or empty */
} DeviceChoice;

/* Finds the device that `params` name. For "auto" that is the first discrete GPU to pass its
 * self-test, which may have to run now, or else the CPU. `show` may be NULL. */
QuernStatus qn_choose_device(DeviceChoice *choice, const QuernModelParams *params,
                             TestProgress *show, QuernError *err);

/* Adds a clause to a notice of NOTICE_SIZE. */
void qn_notice_add(char *notice, const char *format, ...) PRINTF_LIKE(2, 3);
