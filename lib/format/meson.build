lib_sources += files(
  'gguf.c',
  'gguf_read.c',
  'json.c',
  'npy.c',
  'sniff.c',
)
