lib_sources += files(
  'admit.c',
  'job.c',
  'passes.c',
  'prefixes.c',
  'scheduler.c',
  'slots.c',
  'texts.c',
)
