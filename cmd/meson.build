# A static library, so that each tool links only the files that it uses.
cmd_common = static_library(
  'common',
  files(
    'common/complete.c',
    'common/corpus.c',
    'common/drafting.c',
    'common/environment.c',
    'common/escape.c',
    'common/flags_adapter.c',
    'common/flags_engine.c',
    'common/flags_model.c',
    'common/generation.c',
    'common/generation_chat.c',
    'common/generation_flags.c',
    'common/generation_grammar.c',
    'common/generation_setup.c',
    'common/help.c',
    'common/input.c',
    'common/json_out.c',
    'common/lost_pages.c',
    'common/man.c',
    'common/outputs.c',
    'common/progress.c',
    'common/report.c',
    'common/sampling_defaults.c',
    'common/table.c',
    'common/tool.c',
    'common/values.c',
  ),
  dependencies: quern_dep,
)
cmd_dep = declare_dependency(
  link_with: cmd_common,
  include_directories: include_directories('.'),
  dependencies: quern_dep,
)

subdir('bench')
subdir('convert-check')
subdir('embed')
subdir('ops')
subdir('quantize')
subdir('server')

# Each entry, such as 'generate': files('generate.c'), becomes quern-NAME.
tool_sources = {
  'batched-bench': [files('batched-bench.c'), bench_sources, bench_commit],
  'bench': [files('bench.c', 'bench/race.c', 'bench/speculation.c'), bench_sources, bench_commit],
  'convert': files('convert.c'),
  'convert-check': convert_check_sources,
  'embed': embed_sources,
  'generate': files('generate.c'),
  'gguf': files('gguf/main.c', 'gguf/rewrite.c', 'gguf/show.c', 'gguf/verify.c'),
  'imatrix': files('imatrix.c'),
  'ops': ops_sources,
  'perplexity': files('perplexity/job.c', 'perplexity/main.c', 'perplexity/results.c'),
  'quantize': quantize_sources,
  'speculative': files('speculative.c'),
  'tokenize': files(
    'tokenize/decode.c', 'tokenize/encode.c', 'tokenize/main.c', 'tokenize/print.c', 'tokenize/read.c',
  ),
}
