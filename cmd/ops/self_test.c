/* --self-test. */
#include "ops/self_test.h"

#include <string.h>

#include "cli/json_out.h"
#include "cli/report.h"
#include "run/selftest/selftest.h"

static QuernStatus print_verdict(const DeviceInfo *device, const TestVerdict *v, QuernError *err) {
    const char *outcome = qn_outcome_names[v->outcome];
    if (cli.json)
        return print_json(json_pack("{ss so ss so}", "device", device->name, "description",
                                    json_text(device->description), "outcome", outcome, "why",
                                    *v->why ? json_text(v->why) : json_null()),
                          err);
    printf("%s: %s: %s%s%s\n", device->name, device->description, outcome, *v->why ? ": " : "",
           v->why);
    return QUERN_OK;
}

static int test_device(const DeviceInfo *device) {
    if (device->trouble) return report_failure("%s: %s", device->name, device->trouble);
    SelfTest test;
    QuernError err;
    qn_selftest(&test, device, true, progress_show);
    progress_clear();
    if (print_verdict(device, &test.verdict, &err)) return report_error(&err);
    flush_output(); /* the next device may crash the process */
    if (test.unsaved.status) return report_error(&test.unsaved);
    if (test.verdict.outcome == FAILED) return EXIT_CHECK;
    return test.verdict.outcome == PASSED ? EXIT_OK : EXIT_FAILED;
}

static int test_discrete_cards(void) {
    DeviceInfo device;
    int status = EXIT_OK, n_tested = 0;
    bool saw_nvidia = false;
    for (int i = 1; !qn_trial_has_hung() && qn_device_info(i, &device); i++) {
        saw_nvidia |= device.is_nvidia;
        if (!device.is_discrete && !device.trouble) continue;
        const int own = test_device(&device);
        status = MAX(status, own);
        n_tested++;
    }
    if (n_tested) return status;
    if (qn_machine_gpus().has_nvidia && !saw_nvidia)
        return report_failure("an NVIDIA card cannot be used: %s", qn_nvidia_trouble());
    return report_failure("--self-test: found no discrete GPU");
}

int run_self_tests(const char *name) {
    if (!name || !strcmp(name, "auto")) return test_discrete_cards();
    if (!strcmp(name, "cpu")) return report_usage("--self-test: is for GPUs, not the CPU");
    DeviceInfo device;
    QuernError err;
    return qn_device_find(&device, NULL, name, &err) ? report_error(&err) : test_device(&device);
}
