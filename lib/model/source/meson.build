lib_sources += files('checkpoint.c', 'origin.c', 'override.c', 'peft.c', 'peft_config.c', 'sampling.c', 'shape.c', 'source.c')
