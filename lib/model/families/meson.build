lib_sources += files(
  'apertus.c',
  'bert.c',
  'gemma3.c',
  'gemma4.c',
  'gpt2.c',
  'gpt_oss.c',
  'llama.c',
  'mamba.c',
  'phi3.c',
  'qwen2.c',
  'qwen3.c',
  'qwen35.c',
)
