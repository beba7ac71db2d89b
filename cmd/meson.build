cmd_dep = quern_dep

tool_sources = {}
