lib_sources += files('infill.c', 'logprobs.c', 'names.c', 'sampler.c')
