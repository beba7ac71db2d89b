sources = files('main.c', 'self_test.c')
