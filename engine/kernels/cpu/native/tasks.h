// How work is cut into the thread pool's tasks.
#pragma once

#include <algorithm>
#include <vector>

#include "thread_pool.h"

namespace saltgate {

inline Size parts(Size whole, Size part) { return (whole + part - 1) / part; }

template <class T>
void grow(std::vector<T>& buffer, Size size) {
  if (static_cast<Size>(buffer.size()) < size) buffer.resize(size);
}

// Calls `body(row, thread)`.
template <class Body>
void for_each_row(ThreadPool& pool, Size rows, const Body& body) {
  constexpr Size kRowsPerTask = 8;
  pool.run(parts(rows, kRowsPerTask), [&](Size task, int thread) {
    const Size stop = std::min(rows, (task + 1) * kRowsPerTask);
    for (Size row = task * kRowsPerTask; row < stop; ++row) body(row, thread);
  });
}

// How many rows meet a panel in one task. Every run of rows reads all the weights, so the runs are few and
// even.
inline Size rows_in_a_run(Size rows, Size row_bytes) {
  constexpr Size kRowBytesPerTask = 320 * 1024;  // few enough to stay in the L2 cache while panels stream by
  constexpr Size kWholeTiles = 24;               // a multiple of every instruction set's rows in a tile
  const Size runs = parts(rows, std::max(kWholeTiles, kRowBytesPerTask / row_bytes));
  return parts(parts(rows, runs), kWholeTiles) * kWholeTiles;
}

// Calls `body(row, row count, column)` for each `width` columns, which are whole panels.
template <class Body>
void for_each_panel(ThreadPool& pool, Size rows, Size row_bytes, Size outputs, Size width, const Body& body) {
  if (rows == 0) return;
  const Size run = rows_in_a_run(rows, row_bytes), panels = parts(outputs, width);
  pool.run(parts(rows, run) * panels, [&](Size task, int) {
    const Size row = task / panels * run;
    body(row, std::min(run, rows - row), task % panels * width);
  });
}

}  // namespace saltgate
