shared_library('vulkan', 'loader.c', soversion: 1, dependencies: dl)
