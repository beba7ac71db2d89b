sources = files('main.c', 'rewrite.c', 'show.c', 'verify.c')
