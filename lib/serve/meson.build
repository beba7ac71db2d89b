lib_sources += files(
  'admit.c',
  'budget.c',
  'job.c',
  'passes.c',
  'prefixes.c',
  'queue.c',
  'scheduler.c',
  'slots.c',
  'texts.c',
  'tiles.c',
)
