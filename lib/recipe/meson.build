lib_sources += files('file.c', 'recipe.c')
