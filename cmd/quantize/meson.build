sources = files(
  'calibrate.c',
  'flags.c',
  'importance.c',
  'main.c',
  'names.c',
  'operands.c',
  'recipe.c',
  'report.c',
  'sample.c',
)
