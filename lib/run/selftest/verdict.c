/* The file is these lines of text:
 *
 *     quern self-test 1
 *     the card and its driver
 *     the build
 *     outcome, tries and time
 *     why
 */
#include "run/selftest/verdict.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <zlib.h>

#include "base/output.h"

enum { MAX_FILE_BYTES = 1024, MAX_TRIES = 1000 };

/* A digest of the library's sources and of its compiled kernels; lib/meson.build makes it. */
extern const char qn_build_digest[];

const char *const qn_outcome_names[N_OUTCOMES] = {"untested", "passed", "failed", "unfinished"};

static int format_header(char *text, const DeviceInfo *device) {
    return snprintf(text, MAX_FILE_BYTES, "quern self-test 1\n%s, %s, %s\n%s %s\n", device->backend,
                    device->description, device->identity, quern_version(), qn_build_digest);
}

static size_t format_file(char *text, const DeviceInfo *device, const TestVerdict *v) {
    const int at = format_header(text, device);
    snprintf(text + at, MAX_FILE_BYTES - at, "%s %d %lld\n%.*s\n", qn_outcome_names[v->outcome],
             MIN(v->tries, MAX_TRIES), v->time, (int)strcspn(v->why, "\n"), v->why);
    return strlen(text);
}

/* Each header has its own file, so machines and builds can share a home folder. */
static QuernStatus find_path(char *path, const DeviceInfo *device, bool for_writing,
                             QuernError *err) {
    char header[MAX_FILE_BYTES], name[32];
    const int size = format_header(header, device);
    snprintf(name, sizeof(name), "self-test-%08lx.txt", crc32(0, (const Bytef *)header, size));
    return qn_device_cache_path(path, name, for_writing, err);
}

/* Takes the fields loosely, and then accepts them only if they would be written as this text. */
static TestVerdict parse(const char *text, size_t size, const DeviceInfo *device) {
    char expected[MAX_FILE_BYTES];
    const size_t header_size = format_header(expected, device);
    char *rest = header_size < size ? strchr(text + header_size, ' ') : NULL;
    if (!rest) return (TestVerdict){0};
    TestVerdict v = {.tries = (int)strtol(rest, &rest, 10)};
    v.time = strtoll(rest, &rest, 10);
    if (v.tries < 0 || v.time < 0 || *rest != '\n') return (TestVerdict){0};
    snprintf(v.why, sizeof(v.why), "%.*s", (int)strcspn(rest + 1, "\n"), rest + 1);
    for (v.outcome = PASSED; v.outcome < N_OUTCOMES; v.outcome++)
        if (format_file(expected, device, &v) == size && !memcmp(expected, text, size)) return v;
    return (TestVerdict){0};
}

TestVerdict qn_verdict_read(const DeviceInfo *device) {
    char path[PATH_MAX], text[MAX_FILE_BYTES] = "";
    MappedFile file = {0};
    if (find_path(path, device, false, NULL) || qn_file_map(&file, path, NULL))
        return (TestVerdict){0};
    const size_t size = MIN(file.size, sizeof(text) - 1);
    if (size) memcpy(text, file.data, size);
    qn_file_unmap(&file);
    return parse(text, size, device);
}

QuernStatus qn_verdict_write(const DeviceInfo *device, const TestVerdict *verdict,
                             QuernError *err) {
    char path[PATH_MAX], text[MAX_FILE_BYTES];
    OutputFile *file;
    TRY(find_path(path, device, true, err));
    TRY(qn_output_open(&file, path, NULL, 0, err));
    QuernStatus status = qn_output_write(file, text, format_file(text, device, verdict), err);
    if (!status) status = qn_output_commit(file, err);
    qn_output_close(file);
    return status;
}
