lib_sources = []
foreach part : ['base', 'format', 'quant', 'text', 'graph', 'model', 'run', 'serve', 'study']
  subdir(part)
endforeach

libquern = static_library(
  'quern', lib_sources, backend_sources,
  link_whole: backend_kernels,
  include_directories: includes,
  dependencies: [lib_deps, download_deps, dl, cuda_deps],
  install: true,
)
quern_dep = declare_dependency(
  link_with: libquern,
  include_directories: includes,
  dependencies: lib_deps,
)

install_headers('quern.h')
import('pkgconfig').generate(libquern, description: 'Run GGUF language models')
