lib_sources += files(
  'convert.c',
  'from_json.c',
  'from_rwkv.c',
  'from_sentencepiece.c',
  'ids.c',
  'settings.c',
  'spec.c',
)
