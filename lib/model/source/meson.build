lib_sources += files('checkpoint.c', 'fp8.c', 'origin.c', 'override.c', 'peft.c', 'peft_config.c', 'sampling.c', 'shape.c', 'source.c')
