/* A checkpoint's folder as sentence-transformers sees it, for the files that gather from one. */
#pragma once

#include "model/family.h"
#include "model/source/maker.h"

typedef struct Folder {
    Source *source;
    json_t *config;
    const Family *family;
    /* Its other files, each of which may be NULL. */
    json_t *modules, *pooling, *transformer, *tokenizer, *model, *dense[MAX_DENSE];
    const char *transformer_file;
    Embedding found;
} Folder;

/* Close it even after a failure. */
QuernStatus qn_folder_open(Folder *f, json_t *config, Source *source, QuernError *err);
void qn_folder_close(Folder *f);

/* Whether a file, which may be absent, has these words. */
bool qn_folder_mentions(const Folder *f, const char *file, const char *words);

bool qn_module_is(const Folder *f, size_t index, const char *name);

/* Loads a module's config.json, which must be there. */
QuernStatus qn_module_settings(Folder *f, size_t index, json_t **settings, QuernError *err);

/* The text that goes before each input by default; it may be empty. */
Text qn_default_prompt(const Folder *f);

bool qn_is_classifier(const Folder *f);

/* Each of these fills in some of `found`. */
QuernStatus qn_read_classifier(Folder *f, QuernError *err);
QuernStatus qn_read_score_curve(Folder *f, QuernError *err);
QuernStatus qn_read_text_settings(Folder *f, QuernError *err);

QuernStatus qn_write_labels(const Folder *f, const Text *labels, int count, QuernError *err);

/* Puts `found` into the config. */
QuernStatus qn_write_summary(const Folder *f, QuernError *err);
