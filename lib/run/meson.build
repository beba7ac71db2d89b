lib_sources += files(
  'cache.c',
  'context.c',
  'draft_lookup.c',
  'draft_model.c',
  'draft_vocab.c',
  'embed.c',
  'eval.c',
  'model.c',
  'pass.c',
  'sampler.c',
  'speculate.c',
  'tuner.c',
)
