# What needs no socket and no Nettle, which the fuzzer runs too.
route_sources = files(
  'access.c',
  'body.c',
  'chat.c',
  'defaults.c',
  'embed.c',
  'flags.c',
  'jobs.c',
  'load.c',
  'memory.c',
  'native.c',
  'openai.c',
  'presets.c',
  'reply.c',
  'routes.c',
  'sampling.c',
  'settings.c',
  'slots.c',
  'status.c',
  'task.c',
  'tokens.c',
)
server_sources = route_sources + files('daemon.c', 'key_folders.c', 'main.c', 'request.c')
