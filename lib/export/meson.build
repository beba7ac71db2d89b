lib_sources += files('export.c')
