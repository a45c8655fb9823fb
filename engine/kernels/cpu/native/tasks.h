// How work is cut into the thread pool's tasks.
#pragma once

#include <algorithm>
#include <vector>

#include "thread_pool.h"

namespace saltgate {

constexpr Size kFewestRowsForTwoPanels = 32;  // with fewer, the next two could not be fetched meanwhile

inline Size parts(Size whole, Size part) { return (whole + part - 1) / part; }

template <class T>
void grow(std::vector<T>& buffer, Size size) {
  if (static_cast<Size>(buffer.size()) < size) buffer.resize(size);
}

// How much of `whole` one task takes: each thread's share in whole `unit`s, but no more than `most`.
inline Size share_of(const ThreadPool& pool, Size whole, Size unit, Size most) {
  return std::clamp(whole / pool.size() / unit * unit, unit, std::max(unit, most));
}

// Calls `body(row, thread)`.
template <class Body>
void for_each_row(ThreadPool& pool, Size rows, const Body& body) {
  constexpr Size kMostRowsPerTask = 8;
  const Size share = share_of(pool, rows, 1, kMostRowsPerTask);
  pool.run(parts(rows, share), [&](Size task, int thread) {
    const Size stop = std::min(rows, (task + 1) * share);
    for (Size row = task * share; row < stop; ++row) body(row, thread);
  });
}

// How many rows meet a panel in one task. Every run of rows reads all the weights, so the runs are few and
// even.
inline Size rows_in_a_run(RowTiling tiling, Size rows, Size row_bytes, Size fewest_runs = 1) {
  const Size longest = std::max(tiling.run_rows, tiling.run_bytes / row_bytes);
  return rounded_up(parts(rows, std::max(fewest_runs, parts(rows, longest))), tiling.tile_rows);
}

// Calls `body(run, panel)` for each pair. A NUMA node's threads begin with the panels that lie on it, which
// engine/kernels/cpu/memory.py shares out in the same way.
template <class Body>
void for_each_run_and_panel(ThreadPool& pool, Size runs, Size panels, const Body& body) {
  pool.run(runs * panels, [&](Size task, int) {
    const auto [start, stop] = pool.node_share(task / runs, panels);
    const Size within = task - start * runs;
    body(within / (stop - start), start + within % (stop - start));
  });
}

// Calls `body(row, row count, column)` for each `width` columns, which are whole panels.
template <class Body>
void for_each_panel(ThreadPool& pool, RowTiling tiling, Size rows, Size row_bytes, Size outputs, Size width,
                    const Body& body) {
  if (rows == 0) return;
  const Size panels = parts(outputs, width),
             run = rows_in_a_run(tiling, rows, row_bytes, parts(pool.size(), panels));
  for_each_run_and_panel(pool, parts(rows, run), panels, [&](Size index, Size panel) {
    body(index * run, std::min(run, rows - index * run), panel * width);
  });
}

}  // namespace saltgate
