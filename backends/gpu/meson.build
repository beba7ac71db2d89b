gpu_sources = files(
  'attention.c', 'cache_path.c', 'meter.c', 'ops.c', 'products.c', 'record.c',
  'rows.c', 'states.c', 'weight.c',
)
