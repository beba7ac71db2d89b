sources = files('baseline.c', 'main.c', 'race.c', 'save.c', 'speculation.c')
sources += [harness_sources, bench_commit]
