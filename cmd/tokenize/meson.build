sources = files('chat.c', 'chunk.c', 'decode.c', 'encode.c', 'main.c', 'print.c', 'read.c')
