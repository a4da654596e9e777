// bfloat16 products in AMX's tile registers. A block of a panel, and one of a tile of activations, already lie as they
// want them. Every number of rows goes this way, so a row's result still does not depend on its neighbours.
#pragma once

namespace tsllm {
namespace {

#ifdef __AMX_BF16__

// Registers 0 to 3 are sums, 4 and 5 two tiles of activations, and 6 and 7 the halves of the panel.
struct alignas(kLine) AmxShapes {
  static constexpr uint8_t R = kFloatTileRows;
  uint8_t palette = 1, reserved[15] = {};
  uint16_t bytes[16] = {kLine, kLine, kLine, kLine, kLine, kLine, kLine, kLine};
  uint8_t rows[16] = {R, R, R, R, R, R, kBlock / 2, kBlock / 2};
};
constexpr AmxShapes kAmxShapes; // not a local, whose stores GCC 12 would drop as unread
constexpr int kAmxRowBytes = kPanel * 4, kAmxBlockLines = kPanel * value_bytes(TSLLM_BF16_DOT) / kLine;

using AmxSums = Floats[2 * kFloatTileRows][kPanel / kLanes];

// One tile of activations, or two. Each block prefetches so many lines.
template <bool kTwo>
INLINE void amx_tiles(const uint8_t* w, const Bf16Block* x, int blocks, Prefetcher& ahead, int lines, AmxSums& sums) {
  _tile_zero(0);
  _tile_zero(1);
  if (kTwo) {
    _tile_zero(2);
    _tile_zero(3);
  }
  for (int block = 0; block < blocks; block++, x += kFloatTileRows, w += kAmxBlockLines * kLine) {
    _tile_loadd(4, x, sizeof(Bf16Block));
    _tile_loadd(6, w, kAmxRowBytes);
    _tile_dpbf16ps(0, 4, 6);
    _tile_loadd(7, w + kLine, kAmxRowBytes);
    _tile_dpbf16ps(1, 4, 7);
    if (kTwo) {
      _tile_loadd(5, x + blocks * kFloatTileRows, sizeof(Bf16Block));
      _tile_dpbf16ps(2, 5, 6);
      _tile_dpbf16ps(3, 5, 7);
    }
    for (int line = 0; line < lines; line++)
      ahead.advance();
  }
  _tile_stored(0, &sums[0][0], kAmxRowBytes);
  _tile_stored(1, &sums[0][1], kAmxRowBytes);
  if (kTwo) {
    _tile_stored(2, &sums[kFloatTileRows][0], kAmxRowBytes);
    _tile_stored(3, &sums[kFloatTileRows][1], kAmxRowBytes);
  }
}

void amx_linear(const LinearTask& task) {
  const Matrix& m = *task.matrix;
  if (m.format != TSLLM_BF16_DOT)
    return linear(task);
  const uint8_t* cells = m.cells + task.panel * m.panel_bytes;
  const int passes = ceil_div(task.rows, 2 * kFloatTileRows), lines = ceil_div(kAmxBlockLines, passes);
  Prefetcher ahead = {first_prefetched(task, passes), kLine};
  _tile_loadconfig(&kAmxShapes); // each time, since torch may use this thread's registers too
  for (int row = 0; row < task.rows; row += 2 * kFloatTileRows) {
    const Bf16Block* x = (const Bf16Block*)task.input.data + size_t(task.first_row + row) * m.blocks;
    AmxSums sums;
    if (task.rows - row > kFloatTileRows)
      amx_tiles<true>(cells, x, m.blocks, ahead, lines, sums);
    else
      amx_tiles<false>(cells, x, m.blocks, ahead, lines, sums);
    for (int r = 0; r < min(2 * kFloatTileRows, task.rows - row); r++)
      finish<1, 2>(tile_at<TSLLM_BF16_DOT>(task, row + r, 0, {}), {{sums[r][0], sums[r][1]}});
  }
  _tile_release();
}

#else
constexpr auto amx_linear = nullptr;
#endif

} // namespace
} // namespace tsllm
