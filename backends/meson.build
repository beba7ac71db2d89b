backend_sources = files('registry.c')
backend_kernels = []
backend_config = configuration_data()
subdir('cpu')
subdir('vulkan')
configure_file(output: 'backends.h', configuration: backend_config)
