lib_sources += files(
  'gemma3.c',
  'gemma4.c',
  'gemma4uv.c',
  'gemma4v.c',
  'idefics3.c',
  'qwen3vl.c',
  'siglip.c',
)
