backend_sources += files(
  'attend.c',
  'clamp.c',
  'conv.c',
  'device.c',
  'experts.c',
  'gather.c',
  'grids.c',
  'isa.c',
  'limits.c',
  'linear.c',
  'program.c',
  'recur.c',
  'rowwise.c',
  'shift.c',
  'slab.c',
  'ssd.c',
  'store.c',
  'train/attention.c',
  'train/gemm.c',
  'train/isa.c',
  'train/outer.c',
  'train/product.c',
  'train/rows.c',
  'train/tiled.c',
  'train/trainer.c',
  'weight.c',
  'whole.c',
  'wkv.c',
)

# Each template is compiled once for each instruction set, and one set is picked at run time.
cpu_templates = files(
  'attend_tmpl.c', 'curves_tmpl.c', 'pack_tmpl.c', 'product_tmpl.c', 'rows_tmpl.c',
  'types_tmpl.c', 'whole_tmpl.c', 'wkv_tmpl.c',
)
train_templates = files(
  'train/floats_tmpl.c', 'train/rounded_tmpl.c', 'train/slopes_tmpl.c', 'train/state_tmpl.c',
)
bf16_dot_source = files('bf16_dot.c')
instruction_sets = {'scalar': []}
if host_machine.cpu_family() == 'x86_64'
  avx2_flags = ['-mavx2', '-mfma', '-mf16c']
  instruction_sets += {
    'avx2': avx2_flags,
    'avx512': avx2_flags + ['-mavx512f', '-mavx512bw', '-mavx512dq', '-mavx512vl', '-mavx512vnni'],
  }
elif host_machine.cpu_family() == 'aarch64'
  # Compilers for Apple's chips take the dot product for granted.
  instruction_sets += {'neon': host_machine.system() == 'darwin' ? [] : ['-march=armv8.2-a+dotprod']}
endif

foreach isa, flags : instruction_sets
  isa_args = flags + ['-DISA=' + isa, '-DISA_HEADER="simd/@0@.h"'.format(isa)]
  # Tests hold every other set to this one, which under a sanitizer would take most of their time.
  if isa == 'scalar' and sanitized and instruction_sets.keys() != ['scalar']
    isa_args += ['-fno-sanitize=all', '-O2', '-UQN_ROLLED']
  endif
  backend_kernels += static_library(
    'cpu-' + isa, 'attend_tmpl.c', 'curves_tmpl.c', 'limits_tmpl.c', 'rows_tmpl.c',
    'whole_tmpl.c', 'wkv_tmpl.c',
    c_args: isa_args,
    include_directories: includes,
  )
  # The products are unrolled by hand; -O3 only makes them slower to compile.
  unrolled = isa != 'scalar'
  backend_kernels += static_library(
    'cpu-product-' + isa, unrolled ? ['pack_tmpl.c', 'product_tmpl.c', 'types_tmpl.c'] : 'reference.c',
    c_args: isa_args + (unrolled and get_option('optimization') == '3' ? ['-O2'] : []),
    include_directories: includes,
  )
  backend_kernels += static_library(
    'cpu-train-' + isa, train_templates,
    c_args: isa_args + (get_option('optimization') == '3' ? ['-O2'] : []),
    include_directories: includes,
  )
  # Not every CPU with AVX-512 has this extension, so no other code may be compiled for it.
  if isa == 'avx512'
    backend_kernels += static_library(
      'cpu-bf16-dot', bf16_dot_source,
      c_args: isa_args + ['-mavx512bf16'],
      include_directories: includes,
    )
  endif
endforeach
