shared_library('vulkan', 'loader.c', soversion: 1, dependencies: dl)

cmocka = dependency('cmocka', required: get_option('tests'))
if cmocka.found()
  exe = executable('test-pace', 'pace.c', dependencies: [quern_dep, cmocka])
  test('pace', exe, protocol: 'tap', env: ['CMOCKA_MESSAGE_OUTPUT=TAP'])
endif
