lib_sources += files(
  'encode.c',
  'vision.c',
)
