sources = files('job.c', 'main.c', 'results.c')
