registry_source = files('registry.c')
backend_sources = registry_source
backend_kernels = []
backend_config = configuration_data()
subdir('cpu')
subdir('gpu')
subdir('cuda')
subdir('vulkan')
configure_file(output: 'backends.h', configuration: backend_config)
