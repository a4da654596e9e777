// How rows of activations are divided among threads.
#pragma once

#include <algorithm>

#include "runtime.h"

namespace tsllm {

template <class F> void for_each_row(Pool& pool, int rows, const F& f) {
  constexpr int kRowsPerTask = 4;
  pool.run(ceil_div(rows, kRowsPerTask), [&](int task, int) {
    for (int row = task * kRowsPerTask; row < std::min(rows, (task + 1) * kRowsPerTask); row++)
      f(row);
  });
}

inline int tile_rows(const Kernels& kernels, const Activations& input) {
  return input.quantized ? kernels.int8_tile_rows : kernels.float_tile_rows;
}

// A strip is multiplied by at most this many rows at once, and by fewer where their activations
// would not stay in the second-level cache.
constexpr int kMostChunkRows = 288;

inline int chunk_rows(const Kernels& kernels, const Activations& input, int rows) {
  constexpr size_t kChunkBytes = 384 << 10;
  constexpr int kLeastChunkRows = 48;
  const int tile = tile_rows(kernels, input);
  const size_t bytes = input.blocks * (input.quantized ? sizeof(Int8Block) : sizeof(FloatBlock));
  const int most = std::clamp(int(kChunkBytes / bytes), kLeastChunkRows, kMostChunkRows) / tile * tile;
  return round_up(ceil_div(rows, ceil_div(rows, most)), tile);
}

} // namespace tsllm
