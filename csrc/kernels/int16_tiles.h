// Products of 16-bit integers, for TSLLM_INT16. Without VNNI they take no more instructions than int8's, and their
// error is a twentieth. Inputs have a scale for each group of W, and weights one for each output.
#pragma once

namespace tsllm {
namespace {

template <int W> struct Int16Tiles {
  static constexpr int kRows = kFloatTileRows, kWidth = W;
  static constexpr int vectors(int rows) { return float_tile_vectors(rows); }
  static constexpr int prefetches(int) { return W / 16; } // enough for many rows, which is what this is for
  static_assert(int64_t(W) * kLargestInt16Input * kLargestInt16Weight <= INT32_MAX);

  template <int R, int C, class Ahead> __attribute__((noinline)) static void run(const Tile& t) {
    Floats sums[R][C] = {};
    Ahead ahead = {t.ahead};
    const uint8_t* w = t.cells.next + t.column * 4;
    for (const Int16Tile<W>*x = (const Int16Tile<W>*)t.input, *end = x + t.steps; x < end; x++) {
      UNROLLED (line, prefetches(C))
        ahead.advance();
      Ints dots[R][C] = {};
      NO_UNROLL
      for (const int16_t *pair = x->values[0], *stop = pair + W; pair < stop; pair += 2, w += kPanel * 4) {
        Ints weights[C];
        UNROLLED (c, C)
          weights[c] = read<Ints>(w + c * sizeof(Ints));
        UNROLLED (r, R) {
          const Ints input = splat(read<int32_t>((const uint8_t*)pair + r * sizeof x->values[0]));
          UNROLLED (c, C)
            dots[r][c] = dot_pairs(dots[r][c], weights[c], input);
        }
      }
      UNROLLED (r, R)
        UNROLLED (c, C)
          sums[r][c] = fma(to_floats(dots[r][c]), splat(x->scales[r]), sums[r][c]);
      asm("" : : "r"(sums) : "memory"); // the sums wait in memory, since the integers need every register
    }
    UNROLLED (c, C) {
      const Floats scale = read<Floats>(w + c * sizeof(Floats)); // they follow the panel's last unit
      UNROLLED (r, R)
        sums[r][c] *= scale;
    }
    finish(t, sums);
  }
};

} // namespace
} // namespace tsllm
