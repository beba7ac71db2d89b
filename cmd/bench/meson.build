sources = files('baseline.c', 'main.c', 'pictures.c', 'race.c', 'results.c', 'save.c', 'speculation.c')
sources += [harness_sources, bench_commit]
