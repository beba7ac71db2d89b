/* The file of --log-file. It is written as the run goes, so it cannot wait to be whole. */
#pragma once

#include "cli/tool.h"

/* Empties the file and has messages copied to it, unless it could be something that the run reads
 * or writes. `named` has the run's other paths, of which each may be a list. */
QuernStatus open_log(const char *path, const StringList *named, QuernError *err);
