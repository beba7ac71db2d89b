sources = files('main.c')
sources += [harness_sources, bench_commit]
