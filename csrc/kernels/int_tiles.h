// Products with quantized weights. A step adds W products as integers, which is exact, and then scales their sum.
#pragma once

namespace tsllm {
namespace {

constexpr int kUnitRowBytes = kPanel * kIntUnit; // one unit of each output

// The table that turns an index into its level plus `shift`.
INLINE Ints shifted_levels(const Matrix& m, int shift) {
  typedef uint8_t Wrapping __attribute__((vector_size(sizeof(Ints))));
  return (Ints)((Wrapping)level_table(m.levels) + uint8_t(shift));
}
// Levels in the form in which int8 weights are stored.
INLINE Ints stored_levels(const Matrix& m) { return shifted_levels(m, kUnsignedWeights ? 128 : 0); }

// One vector of a step's unit, a byte for each weight.
template <bool kNibbles> INLINE Ints weight_bytes(const uint8_t* units, int unit, Ints table) {
  if constexpr (kNibbles) {
    const Words both = read<Words>(units + unit / 2 * kUnitRowBytes);
    return int4_levels(table, (Ints)((unit % 2 ? both >> 4 : both) & 0x0f0f0f0f));
  } else {
    return read<Ints>(units + unit * kUnitRowBytes);
  }
}

// Adds a step's integer sums to the floats. Every method with 32-bit sums ends in this, so all give the same bits.
template <int W, int R, int C>
INLINE void add_scaled(Floats (&sums)[R][C], const Ints (*dots)[C], const Half* scales, bool have_offsets,
                       const Int8Tile<W>& x) {
  UNROLLED (c, C) {
    const Floats scale = load(scales + c * kLanes);
    UNROLLED (r, R)
      sums[r][c] = fma(to_floats(dots[r][c]), scale * x.scales[r], sums[r][c]);
  }
  if (W == kBlock && have_offsets)
    UNROLLED (c, C) {
      const Floats offset = load(scales + kPanel + c * kLanes);
      UNROLLED (r, R)
        sums[r][c] = fma(offset, splat(x.sums[r]), sums[r][c]);
    }
}

// W is two blocks for rotated int8, whose inputs and weights both have one scale for them. kMostRows is lower than
// the rows of an Int8Tile only beside AMX, where this takes no more than one tile.
template <bool kNibbles, int W, int kMostRows = kInt8TileRows> struct IntTiles {
  static constexpr int kRows = kMostRows, kWidth = W;
  static constexpr int kUnits = kBlock / kIntUnit, kBlockBytes = kPanel * kBlock / (1 + kNibbles);
  static constexpr int vectors(int rows) { return int8_tile_vectors(rows); }
  static constexpr int lines(int vectors) { return ceil_div(vectors * kLanes * kIntUnit, kLine); }
  static constexpr int prefetches(int vectors) {
    return W / kIntUnit / (1 + kNibbles) * lines(vectors) + (kNibbles ? 2 : 1); // and the cell's header
  }

  template <int C, class Ahead> static INLINE void prefetch_unit(Ahead& ahead, int unit) {
    UNROLLED (line, lines(C))
      if (!kNibbles || (unit + line) % 2)
        ahead.advance();
  }

#ifdef TSLLM_I8MM
  template <int R, int C, class Ahead>
  static
      INLINE void multiply(const uint8_t* units, const Int8Tile<W>& x, Ints table, Ahead& ahead, Ints (&dots)[R][C]) {
    constexpr int kPairs = ceil_div(R, 2);
    Ints squares[kPairs][2 * C] = {};
    UNROLLED (unit, W / kIntUnit) {
      prefetch_unit<C>(ahead, unit);
      Ints rows[kPairs];
      UNROLLED (pair, kPairs)
        rows[pair] = read<Ints>(x.values + x.at(2 * pair, unit * kIntUnit));
      UNROLLED (c, 2 * C) {
        const Ints weights = weight_bytes<kNibbles>(units + c * sizeof(Ints), unit, table);
        UNROLLED (pair, kPairs)
          squares[pair][c] = dot_square(squares[pair][c], rows[pair], weights);
      }
    }
    UNROLLED (r, R)
      UNROLLED (c, C)
        dots[r][c] = row_of_squares(squares[r / 2][2 * c], squares[r / 2][2 * c + 1], r % 2);
  }
#else
  template <int R, int C, class Ahead>
  static INLINE void add_block(const uint8_t* units, const int8_t* x, Ints table, Ahead& ahead, Ints (&dots)[R][C]) {
    UNROLLED (unit, kUnits) {
      prefetch_unit<C>(ahead, unit);
      if constexpr (R == 1) // or the compiler gathers the prefetches in bursts, and memory delivers a sixth less
        asm volatile("" : "+r"(ahead.next), "+r"(units) : : "memory");
      if constexpr (W > kBlock && R == 1 && !kUnsignedDots) {
        // Rotated weights stay within 127 as inputs do, so the two may change places, and only the input is prepared.
        const Weights input = prepare(splat(read<int32_t>(x + 4 * unit)));
        UNROLLED (c, C)
          dots[0][c] = dot(dots[0][c], input, weight_bytes<false>(units + c * sizeof(Ints), unit, table));
        continue;
      }
      Weights weights[C];
      UNROLLED (c, C)
        weights[c] = prepare(weight_bytes<kNibbles>(units + c * sizeof(Ints), unit, table));
      UNROLLED (r, R) {
        const Ints input = splat(read<int32_t>(x + r * W + 4 * unit));
        UNROLLED (c, C)
          dots[r][c] = dot(dots[r][c], weights[c], input);
      }
    }
  }

  template <int R, int C, class Ahead>
  static INLINE void multiply(const uint8_t* units, const Int8Tile<W>& x, Ints table, Ahead& ahead,
                              Ints (&dots)[R][C]) {
    UNROLLED (r, R)
      UNROLLED (c, C)
        dots[r][c] = splat(kUnsignedDots ? x.offsets[r] : 0);
    NO_UNROLL // or the compiler issues all the prefetches in one burst
    for (int block = 0; block < W / kBlock; block++)
      add_block(units + block * kBlockBytes, x.values + block * kBlock, table, ahead, dots);
  }
#endif

  template <int R, int C, class Ahead> __attribute__((noinline)) static void run(const Tile& t) {
    const Ints table = kNibbles ? stored_levels(*t.task->matrix) : Ints{};
    Floats sums[R][C];
    start(t, sums);
    Ahead ahead = {t.ahead};
    Cells cells = t.cells;
    const int column = t.column;
    for (const Int8Tile<W>*x = (const Int8Tile<W>*)t.input, *end = x + t.steps; x < end; x++) {
      const uint8_t* units = cells.take(W / kBlock * kBlockBytes) + column * kIntUnit;
      UNROLLED (line, kNibbles ? 2 : 1)
        ahead.advance();
      Ints dots[R][C];
      multiply(units, *x, table, ahead, dots);
      add_scaled(sums, dots, cells.scales + column, cells.have_offsets(), *x);
    }
    finish(t, sums);
  }
};

} // namespace
} // namespace tsllm
