lib_sources += files(
  'gguf.c',
  'gguf_read.c',
  'gguf_write.c',
  'hub.c',
  'hub_choose.c',
  'hub_remote.c',
  'hub_settings.c',
  'imatrix.c',
  'imatrix_file.c',
  'json.c',
  'npy.c',
  'npz.c',
  'safetensors.c',
  'sniff.c',
)
if can_download
  lib_sources += files('http.c', 'hub_download.c')
endif
