lib_sources += files(
  'breakers.c', 'dry.c', 'infill.c', 'logprobs.c', 'names.c', 'sampler.c', 'settings.c', 'stages.c',
)
