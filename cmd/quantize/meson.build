sources = files(
  'calibrate.c',
  'flags.c',
  'importance.c',
  'main.c',
  'operands.c',
  'recipe.c',
  'report.c',
)
