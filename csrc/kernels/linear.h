// Chooses the method for a product, by the weights' format and the number of rows. All methods that one matrix can get
// give the same bits.
#pragma once

namespace tsllm {
namespace {

INLINE bool is_in_pairs(const Matrix& m) { return m.format == TSLLM_INT8_ROTATED && m.group == 2; }

template <int kMostRows> INLINE void run_int_tiles(const LinearTask& task) {
  if (is_4_bit(task.matrix->format))
    run_whole<IntTiles<true, kBlock, kMostRows>, kUnsignedDots>(task);
  else if (is_in_pairs(*task.matrix))
    run_whole<IntTiles<false, 2 * kBlock, kMostRows>, kUnsignedDots>(task);
  else
    run_whole<IntTiles<false, kBlock, kMostRows>, kUnsignedDots>(task);
}

#ifdef TSLLM_AMX

void bf16_linear(const LinearTask& task) { amx_bf16_linear(task); }

void int_linear(const LinearTask& task) {
  constexpr int kMostVectorRows = 4; // so few wait for memory, and would leave most of a tile empty
  if (task.rows <= kMostVectorRows)
    run_int_tiles<kMostVectorRows>(task);
  else if (is_in_pairs(*task.matrix))
    amx_int_linear<2 * kBlock>(task);
  else
    amx_int_linear<kBlock>(task);
}

#else

void bf16_linear(const LinearTask& task) { run_whole<FloatTiles<kBf16Dots ? TSLLM_BF16_DOT : TSLLM_BF16>>(task); }

template <bool kShort = kShortDots> void int_linear(const LinearTask& task) {
  const Matrix& m = *task.matrix;
  if constexpr (kShort) {
    constexpr int kLeastUnpacked = (kLanes == 8 ? 1 : 3) * kInt8TileRows + 1; // rows that make four passes
    if (m.zero_point && task.rows >= kLeastUnpacked)
      return run_slices<ShortTiles<!kShort>>(task, shifted_levels(m, m.zero_point));
    if (m.zero_point)
      return run_whole<ShortTiles<kShort>>(task);
  }
  if (is_4_bit(m.format) && task.rows > 2 * kInt8TileRows)
    run_slices<IntTiles<false, kBlock>>(task, stored_levels(m));
  else
    run_int_tiles<kInt8TileRows>(task);
}

#endif

void linear(const LinearTask& task) {
  switch (task.matrix->format) {
  case TSLLM_F32: return run_whole<FloatTiles<TSLLM_F32>>(task);
  case TSLLM_F16: return run_whole<FloatTiles<TSLLM_F16>>(task);
  case TSLLM_BF16: return run_whole<FloatTiles<TSLLM_BF16>>(task);
  case TSLLM_BF16_DOT: return bf16_linear(task);
  case TSLLM_INT16:
    return input_group(task.input) == 2 ? run_whole<Int16Tiles<2 * kBlock>>(task) : run_whole<Int16Tiles<kBlock>>(task);
  default: return int_linear(task);
  }
}

} // namespace
} // namespace tsllm
