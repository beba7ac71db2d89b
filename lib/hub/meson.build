lib_sources += files('choose.c', 'hub.c', 'remote.c', 'settings.c')
if can_download
  lib_sources += files('download.c', 'http.c')
endif
