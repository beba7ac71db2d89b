lib_sources += files(
  'buffer.c',
  'error.c',
  'file.c',
  'math.c',
  'output.c',
  'pages.c',
  'pool.c',
  'thread.c',
  'version.c',
)
lib_sources += files('os_' + os + '.c')
