backend_sources += files(
  'attention.c', 'meter.c', 'products.c', 'record.c', 'rows.c', 'states.c', 'weight.c',
)
