sources = files('main.c', 'prompts.c')
