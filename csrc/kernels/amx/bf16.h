// bfloat16 products in AMX's tile registers. A block of a panel, and one of a tile of activations, already lie as they
// want them. Every number of rows goes this way, so a row's result still does not depend on its neighbours.
#pragma once

namespace tsllm {
namespace {

// Registers 0 to 3 are sums, 4 and 5 two tiles of activations, and 6 and 7 the halves of the panel.
constexpr TileShapes kBf16Shapes(4, kFloatTileRows, kLine);
constexpr int kBf16BlockLines = kPanel * value_bytes(TSLLM_BF16_DOT) / kLine;

using Bf16Sums = Floats[2 * kFloatTileRows][kPanel / kLanes];

// One tile of activations, or two. Each block prefetches so many lines.
template <bool kTwo>
INLINE void bf16_tiles(const uint8_t* w, const Bf16Block* x, int blocks, Prefetcher& ahead, int lines, Bf16Sums& sums) {
  constexpr int kStride = kPanel * 4;
  zero_tile<0>();
  zero_tile<1>();
  if (kTwo) {
    zero_tile<2>();
    zero_tile<3>();
  }
  for (int block = 0; block < blocks; block++, x += kFloatTileRows, w += kBf16BlockLines * kLine) {
    load_tile<4>(x, sizeof(Bf16Block));
    load_tile<6>(w, kStride);
    dot_bf16_tiles<0, 4, 6>();
    load_tile<7>(w + kLine, kStride);
    dot_bf16_tiles<1, 4, 7>();
    if (kTwo) {
      load_tile<5>(x + blocks * kFloatTileRows, sizeof(Bf16Block));
      dot_bf16_tiles<2, 5, 6>();
      dot_bf16_tiles<3, 5, 7>();
    }
    for (int line = 0; line < lines; line++)
      ahead.advance();
  }
  store_tile<0>(&sums[0][0], kStride);
  store_tile<1>(&sums[0][1], kStride);
  if (kTwo) {
    store_tile<2>(&sums[kFloatTileRows][0], kStride);
    store_tile<3>(&sums[kFloatTileRows][1], kStride);
  }
}

void amx_bf16_linear(const LinearTask& task) {
  const int passes = ceil_div(task.rows, 2 * kFloatTileRows), lines = ceil_div(kBf16BlockLines, passes);
  const ConfiguredTiles configured(kBf16Shapes);
  Tile tile = first_tile(task, kBlock);
  Prefetcher ahead = {first_prefetched(task, passes), kLine};
  for (int row = 0; row < task.rows; row += 2 * kFloatTileRows) {
    const Bf16Block* x = (const Bf16Block*)tile.input + size_t(row) * tile.steps;
    Bf16Sums sums;
    if (task.rows - row > kFloatTileRows)
      bf16_tiles<true>(tile.cells.next, x, tile.steps, ahead, lines, sums);
    else
      bf16_tiles<false>(tile.cells.next, x, tile.steps, ahead, lines, sums);
    for (tile.row = row; tile.row < min(row + 2 * kFloatTileRows, task.rows); tile.row++)
      finish<1, 2>(tile, {{sums[tile.row - row][0], sums[tile.row - row][1]}});
  }
}

} // namespace
} // namespace tsllm
