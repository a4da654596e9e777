// A product of many rows, a slice of its inputs at a time. The slice's weights stay in the first-level cache while all
// rows pass, and if they have fewer than eight bits, they are unpacked to bytes once.
#pragma once

namespace tsllm {
namespace {

constexpr int kSliceBlocks = 20;

// Each block gets a cell of its own.
template <int kBits> __attribute__((noinline)) void unpack(Cells& packed, int blocks, Ints table, uint8_t* out) {
  Cells cells = packed;
  for (int block = 0; block < blocks; block++, out += cells.header_bytes + kPanel * kBlock) {
    const Units<kBits> units(cells.take(Units<kBits>::kBlockBytes), 0);
    for (int at = 0; at < cells.header_bytes; at += kLine)
      __builtin_memcpy(out + at, (const uint8_t*)cells.scales + at, kLine);
    UNROLLED (pair, kBlock / kIntUnit / 2)
      UNROLLED (i, kUnitRowBytes / int(sizeof(Ints))) {
        const Ints low = units.bytes(i, 2 * pair, table), high = units.bytes(i, 2 * pair + 1, table);
        uint8_t* to = out + cells.header_bytes + 2 * pair * kUnitRowBytes + i * sizeof(Ints);
        write(to, low);
        write(to + kUnitRowBytes, high);
      }
  }
  packed = cells;
}

// `table` gives the bytes that the method wants: see shifted_levels().
template <class Method> void run_slices(const LinearTask& task, Ints table = {}) {
  constexpr int kBlocks = Method::kWidth / kBlock;
  alignas(kLine) uint8_t unpacked[kSliceBlocks * (2 * kLine + kPanel * kBlock)];
  alignas(kLine) float sums[kMostTaskRows * kPanel];
  Tile tile = first_tile(task, Method::kWidth);
  Cells cells = tile.cells;
  const int steps = tile.steps, each = ceil_div(steps, ceil_div(steps, kSliceBlocks / kBlocks));
  for (int first = 0; first < steps; first += each, tile.input += each * sizeof(Int8Tile<Method::kWidth>)) {
    const uint8_t* begin = cells.next;
    tile.steps = min(each, steps - first);
    if (const int bits = bits_of(task.matrix->format); bits < 8) {
      (bits == 4 ? unpack<4> : bits == 5 ? unpack<5> : unpack<6>)(cells, tile.steps, table, unpacked);
      tile.cells = {unpacked, nullptr, 0, 1, cells.header_bytes};
    } else {
      tile.cells = cells;
      for (int step = 0; step < tile.steps; step++)
        cells.take(kPanel * Method::kWidth);
    }
    const bool is_last = first + each >= steps;
    tile.before = first ? sums : nullptr;
    tile.so_far = is_last ? nullptr : sums;
    tile.ahead.next = is_last ? next_panel(task) : cells.next;
    run_tiles<Method>(tile, int(cells.next - begin) / tile.steps * each);
  }
}

} // namespace
} // namespace tsllm
