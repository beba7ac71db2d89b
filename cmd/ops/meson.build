ops_sources = files(
  'build.c',
  'cases.c',
  'describe.c',
  'main.c',
  'run.c',
)
