sources = files(
  'data.c', 'flags.c', 'main.c', 'plan.c', 'plot.c', 'print.c', 'saves.c', 'turns.c',
  '../harness/svg.c',
)
