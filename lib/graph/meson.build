lib_sources += files('graph.c', 'plan.c')
