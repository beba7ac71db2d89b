#include "run/choose.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "run/selftest/selftest.h"

typedef struct GpuSearch {
    DeviceChoice *choice;
    TestProgress *show;
    bool wants_layers; /* a number of layers on a GPU was asked for */
    bool named_nvidia; /* the notice speaks of an NVIDIA device */
    bool passed_over;
    bool may_test_again; /* a verdict kept a GPU out */
} GpuSearch;

void qn_notice_add(char *notice, const char *format, ...) {
    size_t at = strlen(notice);
    if (at) at += snprintf(notice + at, NOTICE_SIZE - at, "; ");
    if (at >= NOTICE_SIZE) return;
    va_list args;
    va_start(args, format);
    vsnprintf(notice + at, NOTICE_SIZE - at, format, args);
    va_end(args);
}

static bool pass_over(GpuSearch *s, const DeviceInfo *device, const char *what, const char *why) {
    qn_notice_add(s->choice->notice, "%s (%s) %s: %s", device->name, device->description, what,
                  why);
    s->named_nvidia |= device->is_nvidia;
    s->passed_over = true;
    return false;
}

static bool passes_test(GpuSearch *s, const DeviceInfo *device) {
    SelfTest test;
    qn_selftest(&test, device, false, s->show);
    const TestVerdict *v = &test.verdict;
    if (v->outcome == PASSED) {
        if (test.unsaved.status)
            qn_notice_add(s->choice->notice,
                          "%s passed its self-test, but every run will repeat that: %s",
                          device->name, test.unsaved.message);
        return true;
    }
    if (v->outcome == UNTESTED) return pass_over(s, device, "could not be tested", v->why);
    s->may_test_again = true;
    if (v->outcome == FAILED) return pass_over(s, device, "failed its self-test", v->why);
    char what[96];
    snprintf(what, sizeof(what), "did not finish its self-test, which is due again in %lld min",
             DIV_UP(test.retry_seconds, 60));
    return pass_over(s, device, what, v->why);
}

/* Most machines have an integrated GPU, and it is often slower than their CPU. It is mentioned only
 * where its owner would expect it to be used. */
static bool is_fit(GpuSearch *s, const DeviceInfo *device) {
    if (device->trouble) return pass_over(s, device, "cannot be used", device->trouble);
    if (device->is_discrete) return passes_test(s, device);
    if (device->is_gpu && (s->wants_layers || device->is_nvidia))
        pass_over(s, device, "is not a discrete card", "it is used only if -dev names it");
    return false;
}

static bool find_gpu(GpuSearch *s, DeviceInfo *device) {
    for (int i = 1; !qn_trial_has_hung() && qn_device_info(i, device); i++)
        if (is_fit(s, device)) return true;
    return false;
}

QuernStatus qn_choose_device(DeviceChoice *choice, const QuernModelParams *params,
                             TestProgress *show, QuernError *err) {
    *choice->notice = '\0';
    if (!params->device || strcmp(params->device, "auto") != 0)
        return qn_device_find(&choice->device, &choice->backend, params->device, err);

    /* Waking the drivers takes a tenth of a second, which a machine with no GPU should not pay. */
    const MachineGpus machine = qn_machine_gpus();
    GpuSearch s = {choice, show, .wants_layers = params->gpu_layers > 0};
    DeviceInfo gpu;
    const bool found = machine.has_gpu && find_gpu(&s, &gpu);
    TRY(qn_device_find(&choice->device, &choice->backend, found ? gpu.name : "cpu", err));

    if (qn_trial_has_hung() && !s.passed_over) {
        qn_notice_add(choice->notice, "a GPU stopped answering in its self-test");
        s.passed_over = true;
    } else if (machine.has_nvidia && !s.named_nvidia && !choice->device.is_nvidia) {
        qn_notice_add(choice->notice, "an NVIDIA card cannot be used: %s", qn_nvidia_trouble());
        s.passed_over = true;
    }
    if (s.passed_over)
        qn_notice_add(choice->notice, "running on %s%s", found ? gpu.name : "the CPU",
                      s.may_test_again ? " (quern-ops --self-test tests again)" : "");
    return QUERN_OK;
}
