/* A run's state in a file, from which it goes on to the same bytes. It is little-endian:
 *
 *     SavedHeader
 *     RunSetting[n_settings]
 *     Losses[progress.step + 1]
 *     float values[n_values], kept[n_values], moments[n_moments * n_values]
 *     uint32_t, the CRC-32 of all that */
#pragma once

#include "base/output.h"
#include "train/loop.h"

/* Something that the result depends on. A name with a dash is a flag's, and messages show its
 * value. Any other is a phrase such as "another model", and its value is a digest. */
typedef struct RunSetting {
    char name[32], value[64];
} RunSetting;

/* What a run drew or chose as it began, and has to again. */
typedef struct RunOrigin {
    int64_t time;     /* chat templates may print the date */
    uint32_t seed;    /* it may be a random one */
    uint32_t partial; /* the number of the name that the unfinished adapter has */
    uint64_t output;  /* a digest of the output's name, for which that number holds */
} RunOrigin;

typedef struct RunIdentity {
    RunOrigin origin;
    const RunSetting *settings;
    size_t n_settings;
} RunIdentity;

typedef struct SavedHeader {
    char magic[8];
    uint32_t version, n_settings;
    uint64_t n_values, n_moments;
    RunOrigin origin;
    TrainProgress progress;
} SavedHeader;

typedef struct SavedRun {
    const char *path;
    MappedFile file;
    SavedHeader header;
} SavedRun;

/* Refuses a file that is no saved run. One that is may be damaged, or of any version. */
QuernStatus qn_saved_run_sniff(const char *path, QuernError *err);

/* Checks the whole file. `path` must outlast it. Unmap `file` even after a failure. */
QuernStatus qn_saved_run_open(SavedRun *saved, const char *path, QuernError *err);

/* Names the first of these settings that the saved run had otherwise. It may have had more. */
QuernStatus qn_saved_run_check(const SavedRun *saved, const RunIdentity *run, QuernError *err);

/* Puts a new loop where the saved one was. */
QuernStatus qn_saved_run_restore(const SavedRun *saved, TrainLoop *t, QuernError *err);

/* The most that the file can come to. */
size_t qn_saved_run_size(const TrainLoop *t, const RunIdentity *run);

/* Writes the file and commits it. */
QuernStatus qn_saved_run_write(OutputFile *file, const TrainLoop *t, const RunIdentity *run,
                               QuernError *err);

/* Digests for settings: of a model's weights and of the keys that bear on them; of an adapter. */
QuernStatus qn_model_digest(const Source *source, uint64_t *digest, QuernError *err);
uint64_t qn_adapter_digest(const Parameters *parameters);
