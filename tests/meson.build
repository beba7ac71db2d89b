subdir('avx512')

cmocka = dependency('cmocka', required: get_option('tests'))
if not cmocka.found()
  subdir_done()
endif

unit_tests = [
  'base',
  'checkpoint_files',
  'engine',
  'gguf',
  'model',
  'ops',
  'output',
  'quant',
  'sampler',
  'state',
  'text',
]
foreach name : unit_tests
  exe = executable('test-' + name, 'unit' / name + '.c', dependencies: [quern_dep, cmocka])
  test(name, exe, protocol: 'tap', env: ['CMOCKA_MESSAGE_OUTPUT=TAP'], timeout: 300)
endforeach

exe = executable('test-bench', 'unit/bench.c', bench_arithmetic, dependencies: [cmd_dep, cmocka])
test('bench', exe, protocol: 'tap', env: ['CMOCKA_MESSAGE_OUTPUT=TAP'])
