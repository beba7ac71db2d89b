lib_sources += files(
  'buffer.c',
  'error.c',
  'file.c',
  'math.c',
  'output.c',
  'pages.c',
  'pool.c',
  'system.c',
  'version.c',
)
