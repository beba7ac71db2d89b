lib_sources += files(
  'build.c',
  'cases.c',
  'describe.c',
  'run.c',
  'selftest.c',
  'trial.c',
  'verdict.c',
)
