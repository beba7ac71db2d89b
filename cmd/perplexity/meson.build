sources = files('job.c', 'main.c', 'plot.c', 'results.c', '../harness/svg.c')
