// Products with unquantized weights.
#pragma once

namespace tsllm {
namespace {

template <int Format> struct FloatTiles {
  static constexpr int kRows = kFloatTileRows, kWidth = kBlock;
  static constexpr int kUnit = unit_bytes(Format), kParts = value_bytes(Format) == 64 && kUnit == 4 ? 2 : 1;
  static constexpr int vectors(int rows) { return float_tile_vectors(rows); }
  static constexpr int lines(int vectors) { return ceil_div(vectors * kLanes * kUnit, kLine); }
  static constexpr int prefetches(int vectors) { return kBlock / kParts * lines(vectors); }

  // Input `part` of the unit at p, for kLanes outputs.
  static INLINE Floats weights_at(const uint8_t* p, int part) {
    if constexpr (Format == TSLLM_F32)
      return read<Floats>(p);
    else if constexpr (Format == TSLLM_F16)
      return load((const Half*)p);
    else
      return (Floats)(part ? read<Words>(p) & 0xffff0000u : read<Words>(p) << 16);
  }

  template <int R, int C>
  static INLINE void add_unit(const uint8_t* w, const FloatBlock* x, int k, Floats (&sums)[R][C]) {
    UNROLLED (part, kParts) {
      Floats weights[C];
      UNROLLED (c, C)
        weights[c] = weights_at(w + c * kLanes * kUnit, part);
      UNROLLED (r, R) {
        const Floats input = splat(x[r].values[k + part]);
        UNROLLED (c, C)
          sums[r][c] = fma(weights[c], input, sums[r][c]);
      }
    }
  }

  // The vector type is a parameter so that dot_bf16() need exist only where this is used.
  template <int R, int C, class Pairs = Ints>
  static INLINE void add_unit(const uint8_t* w, const Bf16Block* x, int k, Floats (&sums)[R][C]) {
    Pairs weights[C];
    UNROLLED (c, C)
      weights[c] = read<Pairs>(w + c * kLanes * kUnit);
    UNROLLED (r, R) {
      const Ints input = splat(read<int32_t>(x[r].values + k));
      UNROLLED (c, C)
        sums[r][c] = dot_bf16(sums[r][c], weights[c], input);
    }
  }

  static INLINE auto inputs_of(const Tile& t) {
    if constexpr (Format == TSLLM_BF16_DOT)
      return (const Bf16Block*)t.input;
    else
      return (const FloatBlock*)t.input;
  }

  template <int R, int C, class Ahead> __attribute__((noinline)) static void run(const Tile& t) {
    Floats sums[R][C] = {};
    Ahead ahead = {t.ahead};
    const uint8_t* w = t.cells.next + t.column * kUnit;
    auto x = inputs_of(t);
    for (int step = 0; step < t.steps; step++, x += kRows) {
      NO_UNROLL
      for (int k = 0; k < kBlock; k += kParts, w += kPanel * kUnit) {
        UNROLLED (line, lines(C))
          ahead.advance();
        add_unit(w, x, k, sums);
      }
    }
    finish(t, sums);
  }
};

} // namespace
} // namespace tsllm
