lib_sources += files(
  'checkpoint.c',
  'derived.c',
  'fp8.c',
  'merge.c',
  'origin.c',
  'override.c',
  'peft.c',
  'peft_config.c',
  'prune.c',
  'sampling.c',
  'shape.c',
  'source.c',
)
