project(
  'quern', 'c',
  version: '0.1.0',
  license: 'MIT',
  meson_version: '>= 0.62',
  default_options: ['c_std=c11', 'buildtype=release', 'warning_level=2', 'b_ndebug=if-release'],
)

cc = meson.get_compiler('c')
fs = import('fs')

# Which file of lib/base talks to the system.
on_linux = host_machine.system() == 'linux'
os = on_linux and get_option('os') == 'auto' ? 'linux' : 'posix'

# The same-bits contract needs every fused multiply-add to be one that the source spells out.
add_project_arguments(
  '-D_GNU_SOURCE', '-ffp-contract=off', '-fno-math-errno', '-Wshadow', '-Wvla',
  '-Wmissing-prototypes',
  language: 'c',
)
sanitized = get_option('b_sanitize') != 'none'
if sanitized or get_option('optimization') == '0'
  add_project_arguments('-DQN_ROLLED', language: 'c')
endif

# libcurl is opened only when -hf needs it, so just its headers are used. Nettle checks the hashes.
curl = dependency('libcurl', required: get_option('curl'))
nettle = dependency('nettle', required: get_option('curl'))
can_download = curl.found() and nettle.found()
download_deps = []
if can_download
  download_deps = [curl.partial_dependency(compile_args: true), nettle]
endif

# OpenBLAS too is opened only when it is needed, by --calibrate.
openblas = dependency('openblas', required: get_option('openblas'), method: 'pkg-config')
dl = dependency('dl')

# So is hwloc, on a machine where placing threads can help.
hwloc = dependency('hwloc', version: '>= 2.5', required: get_option('hwloc'))

# The linker leaves these out of the tools that do not call them.
libedit = dependency('libedit', required: get_option('libedit'))
libyaml = dependency('yaml-0.1', required: get_option('yaml'))

# Nettle gives the digest that caches know a picture by.
image_deps = []
has_images = true
foreach name : ['libjpeg', 'libpng', 'libwebp', 'libwebpdemux', 'libexif', 'nettle']
  image_deps += dependency(name, required: get_option('images'))
  has_images = has_images and image_deps[-1].found()
endforeach
if not has_images
  image_deps = []
endif

lib_deps = [
  dependency('threads'),
  cc.find_library('m'),
  dependency('zlib'),
  dependency('jansson'),
  dependency('libpcre2-8'),
  dependency('libutf8proc'),
]

config = configuration_data()
config.set_quoted('QN_VERSION', meson.project_version())
config.set10('QN_HAVE_CURL', can_download)
config.set10('QN_HAVE_HWLOC', hwloc.found())
config.set10('QN_HAVE_IMAGES', has_images)
config.set10('QN_HAVE_LIBEDIT', libedit.found())
config.set10('QN_HAVE_OPENBLAS', openblas.found())
config.set10('QN_HAVE_YAML', libyaml.found())
configure_file(output: 'config.h', configuration: config)

includes = include_directories('.', 'lib')

subdir('backends')
subdir('lib')
subdir('cmd')

# Declared here so that the tools land at the top of the build folder.
tools = {}
foreach name, sources : tool_sources
  tools += {name: executable('quern-' + name, sources, dependencies: cmd_dep, install: true)}
endforeach

microhttpd = dependency('libmicrohttpd', version: '>= 0.9.71', required: get_option('server'))
# Nettle derives the name of each API key's folder.
server_deps = [microhttpd, dependency('nettle', required: get_option('server'))]
if server_deps[0].found() and server_deps[1].found()
  executable('quern-server', server_sources, dependencies: [cmd_dep, server_deps], install: true)
endif

# scripts/generate-docs writes all of these but quern.7.
install_man('man/quern.7')
foreach folder, destination : {
  'man': get_option('mandir') / 'man1',
  'completions/bash': get_option('datadir') / 'bash-completion/completions',
  'completions/zsh': get_option('datadir') / 'zsh/site-functions',
  'completions/fish': get_option('datadir') / 'fish/vendor_completions.d',
}
  install_subdir(folder, install_dir: destination, strip_directory: true, exclude_files: 'quern.7')
endforeach

# They need GNU's linker and glibc, to stand in for the system's calls.
if on_linux
  subdir('tests')
endif
