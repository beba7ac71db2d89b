/* --show-statistics: llama-imatrix's figures on the mean squares of each tensor's inputs. */
#pragma once

#include "format/imatrix.h"

/* Prints its two tables, or JSON with --json. */
QuernStatus print_statistics(const Imatrix *imatrix, QuernError *err);
