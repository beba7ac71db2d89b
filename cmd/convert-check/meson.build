convert_check_sources = files(
  'json.c',
  'main.c',
  'text.c',
)
