/* quern-bench --save-shapes: the shapes as files, so that other programs can be timed on them. */
#pragma once

/* Writes every --shape in every --type, and returns the exit status. */
int save_shapes(const char *folder);
