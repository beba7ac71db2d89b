/* The fields, columns and plot labels of the benchmarks. */
#pragma once

#include "chart.h"
#include "sheet.h"

extern const Layout bench_layout, batched_layout, speculation_layout, picture_layout;
extern const Dimension plot_dimensions[];

/* A cell for the name of a test, such as "pp512" or "tg128 @ d4096". */
void test_cell(char *text, const Row *row, const char *field);

/* And one for a picture's size, such as "1024x768". */
void picture_cell(char *text, const Row *row, const char *field);
