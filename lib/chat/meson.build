lib_sources += files('calls.c', 'chat.c', 'messages.c', 'reply.c', 'strict.c', 'tokens.c')
