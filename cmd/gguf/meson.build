sources = files('edit.c', 'guard.c', 'hash.c', 'main.c', 'rewrite.c', 'show.c', 'verify.c')
