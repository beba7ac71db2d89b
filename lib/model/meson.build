lib_sources += files(
  'adapter.c',
  'blocks.c',
  'builder.c',
  'delta_net.c',
  'embedding.c',
  'experts.c',
  'family.c',
  'foreign_keys.c',
  'head.c',
  'hybrid.c',
  'hyper.c',
  'hyper_config.c',
  'hyper_gguf.c',
  'latent.c',
  'mtp.c',
  'pooling.c',
  'rope.c',
  'rwkv.c',
  'tower.c',
  'traits.c',
)

subdir('families')
subdir('source')
subdir('towers')
