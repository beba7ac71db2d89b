lib_sources = []
foreach part : [
  'base', 'chat', 'export', 'format', 'generate', 'grammar', 'graph', 'hub', 'image', 'jinja', 'model',
  'quant', 'recipe', 'run', 'sample', 'serve', 'study', 'tokenizer', 'train', 'vision',
]
  subdir(part)
endforeach

# A GPU's self-test is remembered for one build. The kernels and the code that launches them count
# as compiled, which takes in their headers, compilers and flags.
compiled = []
foreach library : backend_kernels
  compiled += library.extract_all_objects(recursive: false)
endforeach
build_digest = custom_target(
  input: [lib_sources, backend_sources, compiled],
  output: 'build_digest.c',
  command: [find_program('../scripts/digest'), '@INPUT@'],
  capture: true,
)

libquern = static_library(
  'quern', lib_sources, backend_sources, build_digest,
  link_whole: backend_kernels,
  include_directories: includes,
  dependencies: [
    lib_deps, download_deps, image_deps, hwloc.partial_dependency(compile_args: true), dl, cuda_deps,
  ],
  install: true,
)
quern_dep = declare_dependency(
  link_with: libquern,
  include_directories: includes,
  dependencies: lib_deps,
)

install_headers('quern.h')
# Only what quern.h can reach. Given libquern itself, Meson would require the tools' libraries too.
import('pkgconfig').generate(
  name: 'quern', description: 'Run GGUF language models',
  libraries: ['-L${libdir}', '-lquern', lib_deps, dl, cuda_deps],
)
