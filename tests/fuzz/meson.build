fuzz_targets = static_library(
  'fuzz', 'cache.c', 'hub.c', 'image.c', 'main.c', 'numbers.c', 'pipelines.c', 'requests.c', 'text.c',
  '../../cmd/generate/line_feed.c', '../../cmd/generate/request.c',
  'training.c', '../../cmd/finetune/data.c', '../../cmd/finetune/turns.c',
  dependencies: cmd_dep,
)
if '-fsanitize=fuzzer-no-link' in get_option('c_args')
  executable(
    'fuzz', route_sources,
    link_whole: fuzz_targets, dependencies: [cmd_dep, dependency('nettle')],
    link_args: '-fsanitize=fuzzer',
  )
endif
