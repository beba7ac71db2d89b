lib_sources += files('graph.c', 'ops.c', 'plan.c', 'products.c')
