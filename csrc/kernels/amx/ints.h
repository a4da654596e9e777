// Products with quantized weights in AMX's tile registers. A step's integer sums come from one tile instruction, and
// are scaled as in int_tiles.h, so tiles and vectors give the same bits.
#pragma once

namespace tsllm {
namespace {

// Steps take turns at registers 0, 4 and 6 and at 1, 5 and 7, because a tile register is not renamed.
template <int W> constexpr TileShapes kIntShapes(4, kTileRows, W);

// Sixteen rows by sixteen outputs, whose float sums fill half the vector registers. A block of six bits is two
// parts, each a step with a scale of its own.
template <int W, int kParts> struct AmxTiles {
  static constexpr int kRows = kTileRows, kWidth = W;
  static constexpr int vectors(int) { return 1; }
  static constexpr int prefetches(int) { return 1; } // of as many lines as the step covers

  template <int Turn> static INLINE void multiply(const Int8Tile<W>& x, const uint8_t* units) {
    constexpr int kFirst = Turn % kParts * W / kParts; // of the step's inputs
    load_tile<4 + Turn>(x.values + kFirst, W);
    load_tile<6 + Turn>(units + kFirst * kPanel, kUnitRowBytes);
    zero_tile<Turn>();
    dot_byte_tiles<Turn, 4 + Turn, 6 + Turn>();
  }

  // A step's sums are stored one step after they are begun, and scaled one step later still, so that the tile unit
  // and the vector units work at once. A tile's rows past R are multiplied too, and then ignored.
  template <int R, int C, class> __attribute__((noinline)) static void run(const Tile& t) {
    constexpr unsigned kRing = 4;
    Ints dots[kRing][kTileRows][C];
    const Half* scales[kRing];
    Floats sums[R][C];
    start(t, sums);
    Cells cells = t.cells;
    const Int8Tile<W>* x = (const Int8Tile<W>*)t.input;
    const uint8_t* ahead = t.ahead.next;
    const uint8_t* units = nullptr;
    const unsigned steps = t.steps * kParts, column = t.column;
    for (unsigned step = 0; step < steps + 2; step++) {
      if (step < steps) {
        if (step % kParts == 0)
          units = cells.take(kPanel * W) + column * kIntUnit;
        scales[step % kRing] = cells.scales + step % kParts * kPanel + column;
        step % 2 ? multiply<1>(x[step / kParts], units) : multiply<0>(x[step / kParts], units);
        for (; ahead < t.ahead.next + (step / kParts + 1) * t.ahead.step; ahead += kLine)
          prefetch(ahead);
      }
      if (const unsigned last = step - 1; last < steps)
        last % 2 ? store_tile<1>(dots[last % kRing], kLine) : store_tile<0>(dots[last % kRing], kLine);
      if (const unsigned done = step - 2; done < steps)
        add_scaled(sums, dots[done % kRing], scales[done % kRing], kParts == 1 && cells.have_offsets(),
                   x[done / kParts]);
    }
    finish(t, sums);
  }
};

template <int W, int kParts = 1> void amx_int_linear(const LinearTask& task) {
  const ConfiguredTiles configured(kIntShapes<W / kParts>);
  run_slices<AmxTiles<W, kParts>>(task, stored_levels(*task.matrix));
}

} // namespace
} // namespace tsllm
