lib_sources += files('checkpoint.c', 'origin.c', 'override.c', 'sampling.c', 'shape.c', 'source.c')
