registry_source = files('registry.c')
machine_source = files('machine.c')
backend_sources = registry_source + machine_source
backend_kernels = []
backend_config = configuration_data()
subdir('cpu')
subdir('gpu')
subdir('cuda')
subdir('vulkan')
configure_file(output: 'backends.h', configuration: backend_config)
backend_kernels += static_library('gpu-host', gpu_sources, include_directories: includes)
