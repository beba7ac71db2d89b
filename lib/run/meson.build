lib_sources += files(
  'cache.c',
  'context.c',
  'eval.c',
  'model.c',
  'pass.c',
  'sampler.c',
)
