lib_sources += files(
  'chunks.c',
  'divergence.c',
  'importance.c',
  'inputs.c',
  'logits_file.c',
  'perplexity.c',
  'record.c',
  'spool.c',
)

subdir('calibrate')
subdir('check')
