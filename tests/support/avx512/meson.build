# quern-ops with the AVX-512 kernels running on plain C. Its objects come before the library's.
emulated_sources = [cpu_templates, train_templates, bf16_dot_source, files('isa.c')]
emulated_ops = executable(
  'ops-avx512',
  tool_sources['ops'], emulated_sources,
  c_args: ['-O1', '-Wno-psabi', '-DQN_ROLLED', '-DISA=avx512', '-DISA_HEADER="simd/avx512.h"'],
  dependencies: cmd_dep,
)
test('avx512-emulated', emulated_ops, timeout: 300)
