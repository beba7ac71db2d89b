/* What a GPU's self-test found, and the file that remembers it for one card, driver and build. */
#pragma once

#include "graph/devices.h"

typedef enum TestOutcome {
    UNTESTED,
    PASSED,
    FAILED,     /* it computed wrongly */
    UNFINISHED, /* it crashed, hung, was interrupted or lost the device */
    N_OUTCOMES
} TestOutcome;

typedef struct TestVerdict {
    TestOutcome outcome;
    int tries;      /* that were unfinished, in a row */
    long long time; /* of the latest, in seconds since 1970 */
    char why[256];  /* unless it passed */
} TestVerdict;

extern const char *const qn_outcome_names[N_OUTCOMES];

/* A file that is missing, damaged or of another version reads as UNTESTED. */
TestVerdict qn_verdict_read(const DeviceInfo *device);
QuernStatus qn_verdict_write(const DeviceInfo *device, const TestVerdict *verdict, QuernError *err);
