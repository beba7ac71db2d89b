sources = files('feed.c', 'flags.c', 'lines.c', 'llama_formats.c', 'main.c', 'results.c')
