// Chooses the method for a product, by the weights' format and the number of rows. All methods that one matrix can get
// give the same bits.
#pragma once

namespace tsllm {
namespace {

INLINE bool is_in_pairs(const Matrix& m) { return m.format == TSLLM_INT8_ROTATED && m.group == 2; }

// Up to so many rows wait for memory. For more, five and six bits are unpacked first.
constexpr int kFewRows = kInt8TileRows < 4 ? kInt8TileRows : 4;

template <int kMostRows> INLINE void run_int_tiles(const LinearTask& task) {
  switch (bits_of(task.matrix->format)) {
  case 4: return run_whole<IntTiles<4, kBlock, kMostRows>, kUnsignedDots>(task);
  case 5: return run_whole<IntTiles<5, kBlock, kFewRows>>(task);
  case 6: return run_whole<IntTiles<6, kBlock, kFewRows>>(task);
  }
  if (is_in_pairs(*task.matrix))
    run_whole<IntTiles<8, 2 * kBlock, kMostRows>, kUnsignedDots>(task);
  else
    run_whole<IntTiles<8, kBlock, kMostRows>, kUnsignedDots>(task);
}

#ifdef TSLLM_AMX

void bf16_linear(const LinearTask& task) { amx_bf16_linear(task); }

void int_linear(const LinearTask& task) {
  if (task.rows <= kFewRows) // they would leave most of a tile empty
    run_int_tiles<kFewRows>(task);
  else if (task.matrix->format == TSLLM_INT6)
    amx_int_linear<kBlock, 2>(task);
  else if (is_in_pairs(*task.matrix))
    amx_int_linear<2 * kBlock>(task);
  else
    amx_int_linear<kBlock>(task);
}

#else

void bf16_linear(const LinearTask& task) { run_whole<FloatTiles<kBf16Dots ? TSLLM_BF16_DOT : TSLLM_BF16>>(task); }

template <bool kShort = kShortDots> void int_linear(const LinearTask& task) {
  const Matrix& m = *task.matrix;
  const int bits = bits_of(m.format);
  if constexpr (kShort) {
    constexpr int kMostPacked = (kLanes == 8 ? 1 : 3) * kInt8TileRows; // more rows make four passes
    if (m.zero_point && task.rows > (bits == 4 ? kMostPacked : kFewRows))
      return run_slices<ShortTiles<kShort * 8>>(task, shifted_levels(m, m.zero_point));
    if (m.zero_point)
      return bits == 4 ? run_whole<ShortTiles<kShort * 4>>(task) : run_whole<ShortTiles<kShort * 5, kFewRows>>(task);
  }
  if (bits == 6 && task.rows > kFewRows)
    run_slices<IntTiles<8, kBlock, kInt8TileRows, 2>>(task, stored_levels(m));
  else if (bits < 8 && task.rows > (bits == 4 ? 2 * kInt8TileRows : kFewRows))
    run_slices<IntTiles<8, kBlock>>(task, stored_levels(m));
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
