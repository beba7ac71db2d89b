lib_sources += files(
  'grids.c',
  'plain.c',
  'presets.c',
  'types.c',
  'unpack.c',
  'unpack_grid.c',
)
