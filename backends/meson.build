backend_sources = files('registry.c')
backend_kernels = []
subdir('cpu')
