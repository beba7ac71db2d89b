backend_sources = []
backend_kernels = []
