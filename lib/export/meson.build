lib_sources += files('export.c', 'scan.c')

if host_machine.cpu_family() == 'x86_64'
  backend_kernels += static_library(
    'scan-avx2', 'scan.c',
    c_args: ['-mavx2', '-mf16c', '-DQN_FOR_AVX2'],
    include_directories: includes,
  )
endif
