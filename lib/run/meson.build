lib_sources += files(
  'batch.c',
  'cache.c',
  'capacity.c',
  'choose.c',
  'context.c',
  'embed.c',
  'embed_text.c',
  'encoder.c',
  'eval.c',
  'executor.c',
  'head.c',
  'long_rope.c',
  'model.c',
  'offload.c',
  'pass.c',
  'place_head.c',
  'placement.c',
  'state_file.c',
  'state_identity.c',
  'state_scrub.c',
)

subdir('selftest')
