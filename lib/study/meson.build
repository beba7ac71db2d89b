lib_sources += files(
  'check/activations.c',
  'check/check.c',
  'check/metadata.c',
  'check/outputs.c',
  'check/probe_texts.c',
  'check/prompt.c',
  'check/reference.c',
  'check/tensors.c',
  'check/tokenizer.c',
  'check/tolerance.c',
  'check/trade.c',
  'check/values.c',
  'check/verdict.c',
  'chunks.c',
  'divergence.c',
  'importance.c',
  'inputs.c',
  'logits_file.c',
  'perplexity.c',
  'record.c',
)

subdir('calibrate')
