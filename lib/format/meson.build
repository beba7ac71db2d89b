lib_sources += files(
  'gguf.c',
  'gguf_hash.c',
  'gguf_read.c',
  'gguf_value.c',
  'gguf_write.c',
  'imatrix.c',
  'imatrix_file.c',
  'json.c',
  'npy.c',
  'npz.c',
  'safetensors.c',
  'sniff.c',
)
