sources = files('main.c', 'self_test.c', 'training.c', 'training_cases.c')
