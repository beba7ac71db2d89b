lib_sources += files(
  'chunks.c',
  'divergence.c',
  'importance.c',
  'inputs.c',
  'logits_file.c',
  'perplexity.c',
  'record.c',
  'spool.c',
  'task_draw.c',
  'task_file.c',
  'tasks.c',
)

subdir('calibrate')
subdir('check')
