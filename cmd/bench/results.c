#include "results.h"

#include "harness/stats.h"

void note_samples(Row *row, double *samples, size_t n, int tokens) {
    const Summary time = summarize(samples, n);
    json_t *ns = json_array(), *ts = json_array();
    for (size_t i = 0; i < n; i++) {
        json_array_append_new(ns, json_integer((json_int_t)samples[i]));
        samples[i] = 1e9 * tokens / samples[i];
        json_array_append_new(ts, json_real(samples[i]));
    }
    const Summary speed = summarize(samples, n);
    json_object_set_new(row, "samples_ns", ns);
    json_object_set_new(row, "samples_ts", ts);
    row_set_int(row, "avg_ns", (int64_t)time.mean);
    row_set_int(row, "stddev_ns", (int64_t)time.stddev);
    row_set_real(row, "avg_ts", speed.mean);
    row_set_real(row, "stddev_ts", speed.stddev);
}

void note_ceiling(Row *row, const Cost *cost, DeviceLimits limits, int tokens) {
    const double ceiling = tokens / (cost->memory_seconds + cost->compute_seconds);
    row_set_real(row, "bytes_per_token", cost->bytes / tokens);
    row_set_real(row, "macs_per_token", (cost->int8_macs + cost->f32_macs) / tokens);
    row_set_real(row, "limit_bytes_per_second", limits.bytes_per_second);
    row_set_real(row, "limit_int8_macs_per_second", limits.int8_macs_per_second);
    row_set_real(row, "limit_f32_macs_per_second", limits.f32_macs_per_second);
    row_set_real(row, "ceiling_ts", ceiling);
    row_set_real(row, "ceiling_share", row_real(row, "avg_ts") / ceiling);
    row_set_text(row, "ceiling_bound",
                 cost->memory_seconds > cost->compute_seconds ? "memory" : "compute");
}
