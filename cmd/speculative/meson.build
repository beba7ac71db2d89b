sources = files('main.c')
