lib_sources += files(
  'builder.c',
  'families/gpt2.c',
  'families/llama.c',
  'families/qwen2.c',
  'families/qwen3.c',
  'family.c',
  'hyper.c',
  'recipe.c',
  'rope.c',
  'shape.c',
  'source.c',
  'traits.c',
)
