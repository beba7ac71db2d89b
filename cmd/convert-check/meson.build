sources = files('json.c', 'main.c', 'text.c')
