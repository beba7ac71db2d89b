subdir('cli')
subdir('common')

# A static library, so that each tool links only the files that it uses.
cmd_deps = [quern_dep, libedit, libyaml]
cmd_common = static_library('common', cli_sources, common_sources, dependencies: cmd_deps)
cmd_dep = declare_dependency(
  link_with: cmd_common,
  include_directories: include_directories('.'),
  dependencies: cmd_deps,
)

subdir('harness')
subdir('server')

# Each of these folders sets `sources`, and becomes quern-NAME.
tool_sources = {}
foreach name : [
  'batched-bench', 'bench', 'convert', 'convert-check', 'embed', 'finetune', 'generate', 'gguf',
  'imatrix', 'ops', 'perplexity', 'quantize', 'speculative', 'tokenize',
]
  subdir(name)
  tool_sources += {name: sources}
endforeach
