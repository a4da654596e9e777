// AMX's tile instructions in software, after Intel's manual, so that any x86 machine tests the kernels that use them.
// Whatever would fault on a processor ends the program.
#pragma once

#include <cstdio>
#include <cstdlib>

namespace tsllm {
namespace {

struct TileRegisters {
  static constexpr int kCount = 8, kRows = 16, kBytes = 64;
  bool is_configured;
  int rows[kCount], bytes[kCount];
  uint8_t data[kCount][kRows][kBytes];
};
thread_local TileRegisters tiles;

void fault_unless(bool holds, const char* rule) {
  if (!holds) {
    std::printf("AMX would fault: %s\n", rule);
    std::exit(1);
  }
}

void check_tile(int tile) {
  fault_unless(tiles.is_configured && tile < tiles.kCount && tiles.rows[tile], "a tile must be configured");
  fault_unless(tiles.bytes[tile] % 4 == 0, "a tile's rows are whole words");
}

// 64 bytes: the palette, 15 zeros, 16 widths of two bytes, and 16 numbers of rows. It also clears every tile.
void configure_tiles(const void* shapes) {
  const uint8_t* given = (const uint8_t*)shapes;
  fault_unless(given[0] == 1, "the palette is 1");
  for (int i = 1; i < 16; i++)
    fault_unless(given[i] == 0, "reserved bytes are zero");
  tiles = {};
  tiles.is_configured = true;
  for (int tile = 0; tile < 16; tile++) {
    const int bytes = read<uint16_t>(given + 16 + 2 * tile), rows = given[48 + tile];
    fault_unless(bytes <= tiles.kBytes && rows <= tiles.kRows && !bytes == !rows, "a tile is at most 16 by 64 bytes");
    fault_unless(tile < tiles.kCount || !rows, "there are eight tiles");
    if (tile < tiles.kCount)
      tiles.rows[tile] = rows, tiles.bytes[tile] = bytes;
  }
}

void release_tiles() { tiles.is_configured = false; }

template <int T> void zero_tile() {
  check_tile(T);
  __builtin_memset(tiles.data[T], 0, sizeof tiles.data[T]);
}

template <int T> void load_tile(const void* rows, long stride) {
  zero_tile<T>();
  for (int row = 0; row < tiles.rows[T]; row++)
    __builtin_memcpy(tiles.data[T][row], (const uint8_t*)rows + row * stride, tiles.bytes[T]);
}

template <int T> void store_tile(void* rows, long stride) {
  check_tile(T);
  for (int row = 0; row < tiles.rows[T]; row++)
    __builtin_memcpy((uint8_t*)rows + row * stride, tiles.data[T][row], tiles.bytes[T]);
}

// For each row m of the sums and each k: sums[m] = add(sums[m], word k of a[m], b[k]), where a lane is a column.
template <class Add> INLINE void dot_tiles(int sums, int a, int b, Add add) {
  check_tile(sums), check_tile(a), check_tile(b);
  fault_unless(sums != a && sums != b && a != b, "a product takes three different tiles");
  fault_unless(tiles.rows[sums] == tiles.rows[a] && tiles.bytes[a] == 4 * tiles.rows[b] &&
                   tiles.bytes[sums] == tiles.bytes[b],
               "the shapes of a product's tiles fit each other");
  for (int m = 0; m < tiles.rows[sums]; m++) {
    Words row = read<Words>(tiles.data[sums][m]);
    for (int k = 0; k < tiles.rows[b]; k++)
      row = add(row, read<uint32_t>(tiles.data[a][m] + 4 * k), read<Words>(tiles.data[b][k]));
    write(tiles.data[sums][m], row);
  }
}

template <int Sums, int A, int B, bool kSignedA = true, bool kSignedB = true> void dot_byte_tiles() {
  dot_tiles(Sums, A, B, [](Words sums, uint32_t a, Words b) {
    for (int i = 0; i < 4; i++) {
      const Words top = b << (24 - 8 * i);
      const int factor = kSignedA ? int8_t(a >> 8 * i) : uint8_t(a >> 8 * i);
      sums += (kSignedB ? (Words)((Ints)top >> 24) : top >> 24) * uint32_t(factor);
    }
    return sums;
  });
}

// A processor rounds at other points, so its last bits differ.
template <int Sums, int A, int B> void dot_bf16_tiles() {
  dot_tiles(Sums, A, B, [](Words sums, uint32_t a, Words b) {
    const Words both = a - Words{};
    const Floats even = (Floats)(both << 16) * (Floats)(b << 16);
    return (Words)((Floats)sums + even + (Floats)(both & 0xffff0000u) * (Floats)(b & 0xffff0000u));
  });
}

} // namespace
} // namespace tsllm
