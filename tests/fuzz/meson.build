fuzz_targets = static_library('fuzz', 'main.c', 'numbers.c', 'text.c', dependencies: quern_dep)
if '-fsanitize=fuzzer-no-link' in get_option('c_args')
  executable('fuzz', link_whole: fuzz_targets, dependencies: quern_dep, link_args: '-fsanitize=fuzzer')
endif
