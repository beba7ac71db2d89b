lib_sources += files(
  'gguf.c',
  'gguf_read.c',
  'gguf_write.c',
  'json.c',
  'npy.c',
  'safetensors.c',
  'sniff.c',
)
