lib_sources += files('calls.c', 'chat.c', 'messages.c', 'named.c', 'pictures.c', 'reply.c', 'strict.c', 'tokens.c')
