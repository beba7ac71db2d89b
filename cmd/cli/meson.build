cli_sources = files(
  'complete.c',
  'environment.c',
  'escape.c',
  'help.c',
  'json_out.c',
  'lost_pages.c',
  'man.c',
  'progress.c',
  'report.c',
  'table.c',
  'tool.c',
  'values.c',
)
