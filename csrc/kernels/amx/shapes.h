// The shapes of AMX's eight tile registers.
#pragma once

namespace tsllm {
namespace {

constexpr int kTileRows = 16;

struct alignas(kLine) TileShapes {
  uint8_t palette = 1, reserved[15] = {};
  uint16_t bytes[16] = {};
  uint8_t rows[16] = {};

  // The first tiles hold sums for 16 outputs, the next `depth` bytes of each row, and the last two the weights.
  constexpr TileShapes(int sum_tiles, int height, int depth) {
    for (int tile = 0; tile < 8; tile++) {
      const bool is_input = tile >= sum_tiles && tile < 6;
      bytes[tile] = uint16_t(is_input ? depth : kLine);
      rows[tile] = uint8_t(tile < 6 ? height : depth / 4);
    }
  }
};

// Each task configures the tiles anew, since torch may use this thread's registers too.
class ConfiguredTiles {
public:
  explicit ConfiguredTiles(const TileShapes& shapes) { configure_tiles(&shapes); }
  ~ConfiguredTiles() { release_tiles(); }
};

} // namespace
} // namespace tsllm
