lib_sources += files('checkpoint.c', 'origin.c', 'sampling.c', 'shape.c', 'source.c')
