lib_sources += files(
  'draft_head.c',
  'draft_lookup.c',
  'draft_model.c',
  'draft_vocab.c',
  'generation.c',
  'infill.c',
  'prompt.c',
  'speculate.c',
  'stream.c',
  'tuner.c',
)
