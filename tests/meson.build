if not sanitized # it would take a minute, to check the same templates as AVX2
  subdir('support/avx512')
endif

# Tools that are linked with this look for /dev and /proc in their working folder.
rooted = static_library('rooted', machine_source, include_directories: includes, c_args: '-DQN_ROOT="."')
executable(
  'rooted-generate', objects: tools['generate'].extract_all_objects(recursive: false),
  link_whole: rooted, dependencies: cmd_dep,
)

if host_machine.cpu_family() == 'x86_64' and add_languages('cpp', native: false, required: get_option('tests'))
  subdir('gpu/cuda')
endif
if has_vulkan
  subdir('gpu/vulkan')
endif

executable(
  'faulty-speculative', tool_sources['speculative'], 'support/faulty_round.c',
  dependencies: cmd_dep, link_args: '-Wl,--wrap=qn_speculate',
)
foreach name : ['perplexity', 'speculative']
  executable(
    'cramped-' + name, 'support/little_memory.c',
    objects: tools[name].extract_all_objects(recursive: false),
    dependencies: cmd_dep, link_args: '-Wl,--wrap=qn_memory_available',
  )
endforeach

shared_module('failing', 'support/failing.c', dependencies: dl, override_options: ['b_sanitize=none'])

subdir('fuzz')
executable('sampler-probe', 'support/sampler_probe.c', dependencies: cmd_dep)
executable('gradient-probe', 'support/gradient_probe.c', dependencies: quern_dep)
executable('head-probe', 'support/head_probe.c', dependencies: quern_dep)
executable('image-probe', 'support/image_probe.c', dependencies: quern_dep)
executable('tower-probe', 'support/tower_probe.c', dependencies: quern_dep)
executable('supply-probe', 'support/supply_probe.c', dependencies: quern_dep)
executable('chat-driver', 'support/chat_driver.c', dependencies: quern_dep)

executable(
  'grammar-probe', 'support/grammar_probe.c',
  dependencies: quern_dep, link_args: '-Wl,--wrap=calloc,--wrap=realloc',
)

cmocka = dependency('cmocka', required: get_option('tests'))
if not cmocka.found()
  subdir_done()
endif

# The user's own cache is not for tests to touch.
unit_env = ['CMOCKA_MESSAGE_OUTPUT=TAP', 'XDG_CACHE_HOME=' + meson.project_build_root() / 'test-cache']

unit_tests = [
  'attention',
  'latent',
  'base',
  'calibrate',
  'chat',
  'checkpoint_files',
  'engine',
  'entries',
  'generation',
  'gguf',
  'gradients',
  'graph',
  'model',
  'ops',
  'os',
  'output',
  'placement',
  'products',
  'quant',
  'sampler',
  'sampler_chains',
  'sampler_stages',
  'scheduler_cache',
  'scheduler_jobs',
  'scheduler_mix',
  'scheduler_texts',
  'scheduler_turns',
  'slot_files',
  'speculate',
  'ssd',
  'state',
  'text',
  'tuner',
  'wkv',
]
tiny = static_library('tiny', 'unit/tiny.c', dependencies: [quern_dep, cmocka])
foreach name : unit_tests
  exe = executable(
    'test-' + name, 'unit' / name + '.c', link_with: tiny, dependencies: [quern_dep, cmocka],
    c_args: name in ['os', 'output'] and os == 'linux' ? '-DOS_LINUX' : [],
  )
  test(name, exe, protocol: 'tap', env: unit_env, timeout: 300)

  # Calibration's sums are no op, so quern-ops does not reach them.
  if name == 'gradients' and is_variable('emulated_ops')
    emulated = executable(
      'test-gradients-avx512',
      objects: [exe.extract_all_objects(recursive: false), emulated_ops.extract_objects(emulated_sources)],
      link_with: tiny, dependencies: [quern_dep, cmocka],
    )
    test('outer-avx512-emulated', emulated, args: 'outer_*', protocol: 'tap', env: unit_env, timeout: 300)
  endif
endforeach

if is_variable('emulation')
  exe = executable(
    'test-slot_files-cuda', 'unit/slot_files.c',
    link_whole: emulation, link_with: tiny, dependencies: [quern_dep, cmocka],
  )
  test('slot_files-cuda', exe, protocol: 'tap', env: unit_env, timeout: 300)
endif

if hwloc.found()
  wrapped = ['topology', 'os_affinity', 'os_cores', 'os_current_cpu', 'os_has_nodes', 'os_prefer_node',
             'os_prefer_no_node', 'os_set_affinity']
  exe = executable(
    'test-affinity', 'unit/affinity.c', dependencies: [quern_dep, cmocka, hwloc],
    link_args: '-Wl,--wrap=qn_' + ',--wrap=qn_'.join(wrapped),
  )
  test('affinity', exe, protocol: 'tap', env: unit_env, timeout: 300)
endif

exe = executable(
  'test-stages', 'unit/stages.c', dependencies: [quern_dep, cmocka],
  link_args: '-Wl,--wrap=qn_pool_run,--wrap=qn_pool_threads',
)
test('stages', exe, protocol: 'tap', env: unit_env)

exe = executable('test-bench', 'unit/bench.c', bench_arithmetic, dependencies: [cmd_dep, cmocka])
test('bench', exe, protocol: 'tap', env: unit_env)

exe = executable(
  'test-scheduler_memory', 'unit/scheduler_memory.c', link_with: tiny,
  dependencies: [quern_dep, cmocka], link_args: '-Wl,--wrap=malloc,--wrap=calloc,--wrap=realloc',
)
test('scheduler_memory', exe, protocol: 'tap', env: unit_env, timeout: 300)
