lib_sources += files('error.c', 'math.c', 'pages.c', 'pool.c', 'version.c')
