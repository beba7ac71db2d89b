lib_sources += files(
  'decode.c',
  'image.c',
  'resize.c',
  'tiling.c',
)
if has_images
  lib_sources += files('jpeg.c', 'orientation.c', 'png.c', 'webp.c')
endif
