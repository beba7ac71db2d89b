sources = files('baseline.c', 'main.c', 'race.c', 'speculation.c')
sources += [harness_sources, bench_commit]
