lib_sources += files(
  'sampler.c',
)
