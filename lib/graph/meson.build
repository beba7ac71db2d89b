lib_sources += files('graph.c', 'op_table.c', 'ops.c', 'plan.c', 'products.c')
