/* A GPU's self-test: a brief check of its ops against the CPU, run once and remembered. */
#pragma once

#include "run/selftest/trial.h"

typedef struct SelfTest {
    TestVerdict verdict;
    long long retry_seconds; /* until one that is unfinished runs again */
    QuernError unsaved;      /* if it has just run and could not be remembered */
} SelfTest;

/* Gives the remembered verdict, unless there is none, it has lapsed or `again` is set. Of the
 * threads and processes that ask together, one runs the test and the others wait for its verdict.
 */
void qn_selftest(SelfTest *test, const DeviceInfo *device, bool again, TestProgress *show);
