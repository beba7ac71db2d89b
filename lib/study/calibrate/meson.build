lib_sources += files(
  'allot.c',
  'balance.c',
  'blas.c',
  'blend.c',
  'calibrate.c',
  'descent.c',
  'feedback.c',
  'fisher.c',
  'fit.c',
  'heads.c',
  'journal.c',
  'metric.c',
  'moments.c',
  'openers.c',
  'pricer.c',
  'prices.c',
  'probes.c',
  'rehearsal.c',
  'room.c',
  'rough.c',
  'sample.c',
  'state.c',
  'sums.c',
  'survey.c',
  'tape.c',
  'tiles.c',
  'trials.c',
)

if host_machine.cpu_family() == 'x86_64'
  backend_kernels += static_library(
    'descent-avx2', 'descent.c',
    c_args: ['-mavx2', '-DQN_FOR_AVX2'],
    include_directories: includes,
  )
endif
