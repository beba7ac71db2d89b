subdir('ops')

lib_sources += files(
  'learner.c',
  'pairs.c',
  'pass.c',
  'schedule.c',
  'targets.c',
)
