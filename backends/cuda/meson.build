# tests/gpu/cuda builds the same sources for the host.
cuda_host_sources = files('card.c', 'limits.c', 'memory.c', 'products.c', 'program.c')
cuda_kernels = [
  'attend', 'attend_halves', 'experts', 'limits', 'matvec', 'rows', 'states', 'store', 'tile',
]
cuda_deps = []

nvcc = find_program('nvcc', '/usr/local/cuda/bin/nvcc', required: get_option('cuda'))
has_cuda = nvcc.found()
if has_cuda
  toolkit = fs.parent(fs.parent(run_command('realpath', nvcc.full_path(), check: true).stdout().strip()))
  cudart = cc.find_library(
    'cudart_static', dirs: [toolkit / 'lib64', toolkit / 'lib'], required: get_option('cuda'),
  )
  stdcxx = cc.find_library('stdc++', required: get_option('cuda'))
  has_cuda = cudart.found() and stdcxx.found()
endif

# As on the CPU, every fused multiply-add is one that the source spells out. A spill is a warning.
nvcc_args = [
  '-std=c++17', '--fmad=false', '-Xcompiler=-fPIC', '-Xptxas=--warn-on-spills',
  '-I' + meson.project_source_root(), '-I' + meson.project_source_root() / 'lib',
]
if get_option('werror')
  nvcc_args += '--Werror=all-warnings'
endif
# The last one's PTX lets a driver compile for later cards.
archs = get_option('cuda-archs')
foreach arch : archs
  nvcc_args += '-gencode=arch=compute_@0@,code=sm_@0@'.format(arch)
endforeach
nvcc_args += '-gencode=arch=compute_@0@,code=compute_@0@'.format(archs[-1])

# A toolkit may be too old for the kernels, or refuse the host's compiler.
if has_cuda
  trial = run_command(
    nvcc, nvcc_args, '-c', meson.current_source_dir() / 'kernels/limits.cu', '-o', '/dev/null',
    check: get_option('cuda').enabled(),
  )
  has_cuda = trial.returncode() == 0
  if not has_cuda
    warning('CUDA is left out, since nvcc cannot compile its kernels: ' + trial.stderr())
  endif
endif
backend_config.set10('QN_HAVE_CUDA', has_cuda)
if not has_cuda
  subdir_done()
endif

cuda_objects = []
foreach name : cuda_kernels
  cuda_objects += custom_target(
    input: 'kernels' / name + '.cu',
    output: 'cuda_' + name + '.o',
    depfile: name + '.d',
    command: [nvcc, nvcc_args, '-MD', '-MF', '@DEPFILE@', '-c', '@INPUT@', '-o', '@OUTPUT@'],
  )
endforeach

backend_sources += cuda_objects
backend_kernels += static_library(
  'cuda-host', cuda_host_sources,
  include_directories: includes,
  c_args: '-isystem' + toolkit / 'include',
)
cuda_deps = [cudart, stdcxx, cc.find_library('rt')]
