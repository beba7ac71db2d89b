# What the two benchmarks share.

# Results name the commit that made them, or the version where there is no repository.
bench_commit = vcs_tag(
  command: ['git', '--git-dir', meson.project_source_root() / '.git', 'rev-parse', '--short', 'HEAD'],
  input: 'commit.h.in',
  output: 'commit.h',
)

harness_sources = files(
  'chart.c',
  'cost.c',
  'describe.c',
  'engine.c',
  'harness.c',
  'layouts.c',
  'markdown.c',
  'plot.c',
  'records.c',
  'settings.c',
  'sheet.c',
  'stats.c',
  'svg.c',
  'sweep.c',
)

# What the unit test covers.
bench_arithmetic = files('cost.c', 'stats.c', 'sweep.c')
