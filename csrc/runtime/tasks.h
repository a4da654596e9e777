// How rows of activations are divided among threads.
#pragma once

#include <algorithm>
#include <vector>

#include "runtime/runtime.h"

namespace tsllm {

// With no more threads than this, a few rows are done sooner than they are shared, and are a small part of a step.
constexpr int kFewThreads = 4;

template <class F> void for_each_row(Pool& pool, int rows, const F& f) {
  const int each = rows <= 4 && pool.threads() <= kFewThreads ? 4 : std::clamp(rows / pool.threads(), 1, 4);
  pool.run(ceil_div(rows, each), [&](int task, int) {
    for (int row = task * each; row < std::min(rows, (task + 1) * each); row++)
      f(row);
  });
}

// Into how many pieces each of so many items may be cut, for threads that would otherwise be idle.
inline int pieces_for_each(const Pool& pool, int items) {
  return pool.threads() <= kFewThreads ? 1 : std::max(1, pool.threads() / std::max(items, 1));
}

// Calls f(row, begin, end) on ranges of each row's `parts`, such as its heads. A row is whole unless there are threads
// to spare.
template <class F> void for_each_part(Pool& pool, int rows, int parts, const F& f) {
  const int pieces = std::min(parts, pieces_for_each(pool, rows));
  if (pieces <= 1)
    return for_each_row(pool, rows, [&](int row) { f(row, 0, parts); });
  pool.run(rows * pieces, [&](int task, int) {
    const int piece = task % pieces;
    f(task / pieces, parts * piece / pieces, parts * (piece + 1) / pieces);
  });
}

inline int tile_rows(const Kernels& kernels, const Activations& input) {
  return is_int8(input.kind) ? kernels.int8_tile_rows : kernels.float_tile_rows;
}

// A panel is multiplied by at most this many rows at once, and by fewer where their activations
// would not stay in the second-level cache.
constexpr int kMostChunkRows = 288;

inline int chunk_rows(const Kernels& kernels, const Activations& input, int rows) {
  constexpr size_t kChunkBytes = 384 << 10;
  constexpr int kLeastChunkRows = 48;
  const int tile = tile_rows(kernels, input);
  const size_t bytes = input.blocks * block_bytes(input.kind);
  const int most = std::clamp(int(kChunkBytes / bytes), kLeastChunkRows, kMostChunkRows) / tile * tile;
  return round_up(ceil_div(rows, ceil_div(rows, most)), tile);
}

// The same, or fewer where so many panels alone would leave some threads without a task.
inline int shared_chunk_rows(Runtime runtime, const Activations& input, int rows, int panels) {
  const int tile = tile_rows(runtime.kernels, input), chunks = ceil_div(runtime.pool.threads(), panels);
  const int chunk = chunk_rows(runtime.kernels, input, rows);
  return ceil_div(rows, chunk) >= chunks ? chunk : std::max(1, rows / chunks / tile) * tile;
}

// Runs of rows that each meet a matrix of their own. Among the tiled activations, each run starts a tile.
class RowGroups {
public:
  struct Chunk {
    int matrix, first, first_tiled, rows;
  };

  RowGroups(const Kernels& kernels, const Activations& like) : kernels_(kernels), like_(like) {}

  void add(int matrix, int count) {
    if (count == 0)
      return;
    const int chunk = chunk_rows(kernels_, like_, count);
    for (int row = 0; row < count; row += chunk)
      chunks.push_back({matrix, rows + row, tiled_rows + row, std::min(chunk, count - row)});
    longest_chunk = std::max(longest_chunk, std::min(chunk, count));
    rows += count;
    tiled_rows += round_up(count, tile_rows(kernels_, like_));
  }

  std::vector<Chunk> chunks;
  int rows = 0, tiled_rows = 0, longest_chunk = 0;

private:
  const Kernels& kernels_;
  Activations like_;
};

} // namespace tsllm
