sources = files('batcher.c', 'line_feed.c', 'main.c', 'prompts.c', 'request.c')
