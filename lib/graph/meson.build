lib_sources += files('graph.c')
