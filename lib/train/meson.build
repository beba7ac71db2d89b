subdir('ops')

lib_sources += files(
  'adapter_file.c',
  'dataset.c',
  'learner.c',
  'loop.c',
  'optimizer.c',
  'packing.c',
  'pairs.c',
  'pass.c',
  'saved_run.c',
  'schedule.c',
  'targets.c',
)
