sources = files('main.c', 'saves.c', 'statistics.c')
