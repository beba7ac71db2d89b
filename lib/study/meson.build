lib_sources += files(
  'inputs.c',
)
