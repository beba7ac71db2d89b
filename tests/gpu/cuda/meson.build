# The tools, with the CUDA back end running on the host. They need no toolkit, and are not installed.
# Their objects come before the library's, so they take the place of its own CUDA and its registry.
emulation = static_library(
  'emulation', cuda_host_sources, registry_source, 'fibers.cpp', 'kernels.cpp', 'runtime.cpp',
  include_directories: includes,
  c_args: '-DQN_EMULATED_CUDA',
  cpp_args: ['-ffp-contract=off', '-fno-strict-aliasing', '-fno-math-errno'],
  override_options: ['cpp_std=c++17', 'optimization=' + (get_option('optimization') == '0' ? '0' : '2')],
)
foreach name : [
  'batched-bench', 'bench', 'convert-check', 'embed', 'generate', 'imatrix', 'ops', 'perplexity',
  'speculative',
]
  executable(
    'quern-' + name, 'patience.c',
    objects: tools[name].extract_all_objects(recursive: false),
    link_whole: [emulation, rooted],
    link_args: '-Wl,--wrap=qn_semaphore_wait_for',
    dependencies: cmd_dep,
  )
endforeach
foreach name : ['head', 'supply', 'tower']
  executable(
    name + '-probe', '../../support' / name + '_probe.c',
    link_whole: emulation, dependencies: quern_dep,
  )
endforeach
