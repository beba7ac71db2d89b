#pragma once

/* Tests the named GPU, or every discrete one for NULL or "auto", and returns the exit status. */
int run_self_tests(const char *name);
