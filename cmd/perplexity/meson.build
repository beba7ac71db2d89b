sources = files('exam.c', 'job.c', 'main.c', 'plot.c', 'results.c', '../harness/svg.c')
