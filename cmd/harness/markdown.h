/* The Markdown format of a sheet. */
#pragma once

#include "sheet.h"

void markdown_begin(Sheet *sheet);
void markdown_add(const Sheet *sheet, const Row *row);
void markdown_end(const Sheet *sheet);

/* A column's cell for a number of bytes: "80.00 MiB" or "1.25 GiB". */
void size_cell(char *text, const Row *row, const char *field);
