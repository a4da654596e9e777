// Products with quantized weights. A step adds W products as integers, which is exact, and then scales their sum.
#pragma once

namespace tsllm {
namespace {

constexpr int kUnitRowBytes = kPanel * kIntUnit; // one unit of each output

typedef uint8_t WrappingBytes __attribute__((vector_size(sizeof(Ints))));

// The table that turns an index into its level plus `shift`. For five and six bits, it is what to add to a code.
INLINE Ints shifted_levels(const Matrix& m, int shift) {
  const WrappingBytes levels =
      is_4_bit(m.format) ? (WrappingBytes)level_table(m.levels) : WrappingBytes{} + uint8_t(lowest_level(m.format));
  return (Ints)(levels + uint8_t(shift));
}
// Levels in the form in which int8 weights are stored.
INLINE Ints stored_levels(const Matrix& m) { return shifted_levels(m, kUnsignedWeights ? 128 : 0); }

// The kMore bits above the fourth of a unit's codes, in their places. `words` are those of the vector's first output.
template <int kMore> INLINE Words high_bits(const uint8_t* words, int unit) {
  const int bit = unit * kIntUnit / 4 * kMore, shift = bit % 8;
  words += bit / 8 * kPanel * 4;
  Words bits;
  if constexpr (kIntUnit == 4)
    bits = read<Words>(words);
  else
    UNROLLED (i, kLanes)
      bits[i] = read<uint32_t>(words + i / 2 * 4) >> i % 2 * kMore;
  return (shift < 4 ? bits << (4 - shift) : bits >> (shift - 4)) & ((1 << kMore) - 1) * 0x10101010u;
}

// A block's weights, from some output on.
template <int kBits> struct Units {
  static constexpr int kBlockBytes = kPanel * kBlock * kBits / 8;
  const uint8_t* at;
  int column; // of that output

  INLINE Units(const uint8_t* block, int column) : at(block + column * kIntUnit), column(column) {}

  // One vector of a unit, a byte for each weight.
  INLINE Ints bytes(int vector, int unit, Ints table) const {
    const uint8_t* own = at + vector * sizeof(Ints);
    if constexpr (kBits == 8)
      return read<Ints>(own + unit * kUnitRowBytes);
    const Words both = read<Words>(own + unit / 2 * kUnitRowBytes), low = (unit % 2 ? both >> 4 : both) & 0x0f0f0f0f;
    if constexpr (kBits == 5 || kBits == 6) {
      const int output = column + vector * int(sizeof(Ints)) / kIntUnit;
      const Words high = high_bits<kBits - 4>(own + kPanel * kBlock / 2 - output * (kIntUnit - 4), unit);
      return (Ints)((WrappingBytes)(low | high) + (WrappingBytes)table);
    }
    return int4_levels(table, (Ints)low);
  }
};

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

// W is two blocks for rotated int8, whose inputs and weights both have one scale for them. A block of six bits is two
// parts, each with a scale of its own. kMostRows is lower than the rows of an Int8Tile only where one tile is all.
template <int kBits, int W, int kMostRows = kInt8TileRows, int kParts = kBits == 6 ? 2 : 1> struct IntTiles {
  static constexpr bool kNibbles = kBits < 8;
  static constexpr int kRows = kMostRows, kWidth = W, kUnits = kBlock / kIntUnit / kParts; // in a part of a block
  static constexpr int kOtherLines = kNibbles ? 2 * (kBits - 3) : kParts; // the cell's header, and any higher bits
  static constexpr int vectors(int rows) { return int8_tile_vectors(rows); }
  static constexpr int lines(int vectors) { return ceil_div(vectors * kLanes * kIntUnit, kLine); }
  static constexpr int prefetches(int vectors) { return W / kIntUnit / (1 + kNibbles) * lines(vectors) + kOtherLines; }

  template <int C, class Ahead> static INLINE void prefetch_unit(Ahead& ahead, int unit) {
    UNROLLED (line, lines(C))
      if (!kNibbles || (unit + line) % 2)
        ahead.advance();
  }

#ifdef TSLLM_I8MM
  template <int R, int C, class Ahead>
  static INLINE void multiply(Units<kBits> units, int part, const Int8Tile<W>& x, Ints table, Ahead& ahead,
                              Ints (&dots)[R][C]) {
    constexpr int kPairs = ceil_div(R, 2);
    Ints squares[kPairs][2 * C] = {};
    UNROLLED (i, W / kBlock * kUnits) {
      const int unit = part * kUnits + i;
      prefetch_unit<C>(ahead, unit);
      Ints rows[kPairs];
      UNROLLED (pair, kPairs)
        rows[pair] = read<Ints>(x.values + x.at(2 * pair, unit * kIntUnit));
      UNROLLED (c, 2 * C) {
        const Ints weights = units.bytes(c, unit, table);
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
  static INLINE void add_part(Units<kBits> units, int part, const int8_t* x, Ints table, Ahead& ahead,
                              Ints (&dots)[R][C]) {
    UNROLLED (i, kUnits) {
      const int unit = part * kUnits + i;
      prefetch_unit<C>(ahead, unit);
      if constexpr (R == 1) // or the compiler gathers the prefetches in bursts, and memory delivers a sixth less
        asm volatile("" : "+r"(ahead.next), "+r"(units.at) : : "memory");
      if constexpr (W > kBlock && R == 1 && !kUnsignedDots) {
        // Rotated weights stay within 127 as inputs do, so the two may change places, and only the input is prepared.
        const Weights input = prepare(splat(read<int32_t>(x + 4 * unit)));
        UNROLLED (c, C)
          dots[0][c] = dot(dots[0][c], input, units.bytes(c, unit, table));
        continue;
      }
      Weights weights[C];
      UNROLLED (c, C)
        weights[c] = prepare(units.bytes(c, unit, table));
      UNROLLED (r, R) {
        const Ints input = splat(read<int32_t>(x + r * W + 4 * unit));
        UNROLLED (c, C)
          dots[r][c] = dot(dots[r][c], weights[c], input);
      }
    }
  }

  static INLINE int32_t offset(const Int8Tile<W>& x, int row, int part) {
    return kParts == 1 ? x.offsets[row] : part ? x.offsets[row] - x.half_offsets[row] : x.half_offsets[row];
  }

  template <int R, int C, class Ahead>
  static INLINE void multiply(Units<kBits> units, int part, const Int8Tile<W>& x, Ints table, Ahead& ahead,
                              Ints (&dots)[R][C]) {
    UNROLLED (r, R)
      UNROLLED (c, C)
        dots[r][c] = splat(kUnsignedDots ? offset(x, r, part) : 0);
    NO_UNROLL // or the compiler issues all the prefetches in one burst
    for (int block = 0; block < W / kBlock; block++, units.at += units.kBlockBytes)
      add_part(units, part, x.values + block * kBlock, table, ahead, dots);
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
      const Units<kBits> units(cells.take(W / kBlock * Units<kBits>::kBlockBytes), column);
      UNROLLED (part, kParts) {
        UNROLLED (line, kOtherLines / kParts)
          ahead.advance();
        Ints dots[R][C];
        multiply(units, part, *x, table, ahead, dots);
        add_scaled(sums, dots, cells.scales + part * kPanel + column, kParts == 1 && cells.have_offsets(), *x);
      }
    }
    finish(t, sums);
  }
};

} // namespace
} // namespace tsllm
