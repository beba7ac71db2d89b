lib_sources += files(
  'recipe.c',
)
