sources = files('adapter.c', 'main.c', 'name.c')
