# Only the headers are needed to build: the loader is opened at run time.
glslc = find_program('glslc', required: get_option('vulkan'))
has_vulkan = glslc.found() and cc.has_header_symbol(
  'vulkan/vulkan_core.h', 'VK_API_VERSION_1_3', required: get_option('vulkan'),
)
backend_config.set10('QN_HAVE_VULKAN', has_vulkan)
if not has_vulkan
  subdir_done()
endif

glsl = [glslc, '--target-env=vulkan1.3', '-Werror']

# Each shader's source and flags.
shaders = {}
foreach name : [
  'attend', 'clamp', 'combine', 'conv', 'delta', 'embed', 'gather', 'group', 'limits', 'matvec',
  'merge', 'norm', 'pool', 'prepare', 'route', 'scan', 'store', 'tile',
]
  shaders += {name: [name, []]}
endforeach

has_dot = run_command(
  glsl, '-DINTEGER_DOT', '-o', '/dev/null', files('shaders/limits.comp'), check: false,
).returncode() == 0
if has_dot
  shaders += {'limits_dot': ['limits', ['-DINTEGER_DOT']], 'matvec_dot': ['matvec', ['-DINTEGER_DOT']]}
else
  warning('This glslc lacks integer dot products, so Vulkan will decode without them.')
endif

has_coop = cc.has_header_symbol('vulkan/vulkan_core.h', 'VK_KHR_cooperative_matrix') and run_command(
  glsl, '-o', '/dev/null', files('shaders/coop.comp'), check: false,
).returncode() == 0
if has_coop
  shaders += {'coop': ['coop', []]}
else
  warning('This glslc or these headers lack cooperative matrices, so Vulkan prompts will go without.')
endif

backend_config.set10('QN_VULKAN_DOT', has_dot)
backend_config.set10('QN_VULKAN_COOP', has_coop)

spirv = []
foreach name, source : shaders
  spirv += custom_target(
    input: 'shaders' / source[0] + '.comp',
    output: name + '.inc',
    depfile: name + '.d',
    command: [glsl, source[1], '-O', '-mfmt=num', '-MD', '-MF', '@DEPFILE@', '@INPUT@', '-o', '@OUTPUT@'],
  )
endforeach
backend_kernels += static_library('vulkan-shaders', 'shaders.c', spirv, include_directories: includes)

gpu_sources += files(
  'api.c',
  'attention.c',
  'backend.c',
  'card.c',
  'device.c',
  'limits.c',
  'memory.c',
  'pace.c',
  'pipeline.c',
  'products.c',
  'program.c',
  'stream.c',
  'weight.c',
  'work.c',
)
