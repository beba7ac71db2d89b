lib_sources += files(
  'codebook.c',
  'encode.c',
  'grids.c',
  'plain.c',
  'presets.c',
  'runs.c',
  'schemes.c',
  'search.c',
  'search_iq1.c',
  'search_nvfp4.c',
  'search_ternary.c',
  'types.c',
  'unpack.c',
  'unpack_grid.c',
)

if host_machine.cpu_family() == 'x86_64'
  backend_kernels += static_library(
    'search-avx2', 'runs.c', 'search.c',
    'search_iq1.c', 'search_nvfp4.c', 'search_ternary.c',
    c_args: ['-mavx2', '-DQN_FOR_AVX2'],
    include_directories: includes,
  )
endif
