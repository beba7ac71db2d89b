sources = files('feed.c', 'flags.c', 'lines.c', 'main.c', 'results.c')
