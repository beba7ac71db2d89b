lib_sources += files(
  'gemma3.c',
  'idefics3.c',
  'siglip.c',
)
