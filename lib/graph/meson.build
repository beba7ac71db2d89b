lib_sources += files('graph.c', 'operands.c', 'ops.c', 'plan.c', 'products.c')
