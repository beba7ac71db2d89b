sources = files('decode.c', 'encode.c', 'main.c', 'print.c', 'read.c')
