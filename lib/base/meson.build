lib_sources += files(
  'affinity.c',
  'buffer.c',
  'cpu_set.c',
  'error.c',
  'file.c',
  'math.c',
  'output.c',
  'pages.c',
  'pool.c',
  'thread.c',
  'topology.c',
  'version.c',
)
lib_sources += files('os_' + os + '.c')
