// Products with weights of four or five bits whose levels are small, on x86 without VNNI. Such a level plus the
// matrix's zero point is an unsigned byte that needs no trick with signs, and a block's products add up in 16 bits.
// That takes half the instructions of int8.
//
// A lane adds 16 products, which always fit with levels up to 16, as Q4_0, Q4_K, GPTQ and AWQ have. With larger ones,
// the few blocks of inputs that could overflow are marked as heavy, and are added in 32 bits. The sums are the same.
//
// With inputs x and shifted levels u, a block's product is scale * (x_scale * sum(u x) - zero_point * x_sum). Taking
// -zero_point out leaves x_sum + sum(u x) * (-kZeroPoints / zero_point) * (x_scale / kZeroPoints). The first of those
// factors is an integer, which costs nothing when the sums are widened. So the zero point takes no instruction.
#pragma once

namespace tsllm {
namespace {

// The vector type is a parameter so that dot_shorts() need exist only where this is used.
template <int kBits, int kMostRows = kInt8TileRows, class Sums = Shorts> struct ShortTiles {
  using Wide = IntTiles<kBits, kBlock>; // whose prefetches suit this too
  static constexpr bool kNibbles = kBits < 8;
  static constexpr int kRows = kMostRows, kWidth = kBlock, kUnits = kBlock / 4;
  static constexpr int vectors(int rows) { return int8_tile_vectors(rows); }
  // Unpacked weights get at least four passes, each of which has little to prefetch.
  static constexpr int prefetches(int vectors) { return kNibbles ? Wide::prefetches(vectors) : 3; }

  template <int R, int C, class Ahead>
  static INLINE void multiply(Units<kBits> units, const int8_t* x, Ints table, Ahead& ahead, Sums (&dots)[R][C]) {
    UNROLLED (unit, kUnits) {
      if (kNibbles)
        Wide::template prefetch_unit<C>(ahead, unit);
      Ints weights[C];
      UNROLLED (c, C)
        weights[c] = units.bytes(c, unit, table);
      UNROLLED (r, R) {
        const Ints input = splat(read<int32_t>(x + r * kBlock + 4 * unit));
        UNROLLED (c, C)
          dots[r][c] = dot_shorts(unit ? dots[r][c] : Sums{}, weights[c], input);
      }
    }
  }

  static INLINE Ints multiply_heavy(Units<kBits> units, int vector, const int8_t* x, Ints table, Ints factors) {
    Ints dots = {};
    NO_UNROLL
    for (int unit = 0; unit < kUnits; unit++) {
      const Ints weights = units.bytes(vector, unit, table), input = splat(read<int32_t>(x + 4 * unit));
      dots = dot_pairs(dots, (Ints)dot_shorts(Sums{}, weights, input), factors);
    }
    return dots;
  }

  template <int R, int C, class Ahead> __attribute__((noinline)) static void run(const Tile& t) {
    static_assert(R <= 8);
    const Matrix& m = *t.task->matrix;
    const Ints table = kNibbles ? shifted_levels(m, m.zero_point) : Ints{};
    const Ints factors = (Ints)(Shorts{} + int16_t(-kZeroPoints / m.zero_point));
    const uint64_t heavy_rows = m.largest * 16 * 127 > INT16_MAX ? ~0ull >> (64 - 8 * R) : 0;
    const float factor = -float(m.zero_point), inverse = 1 / factor;
    Floats sums[R][C];
    start(t, sums);
    Ahead ahead = {t.ahead};
    Cells cells = t.cells;
    const int column = t.column;
    for (const Int8Tile<kBlock>*x = (const Int8Tile<kBlock>*)t.input, *end = x + t.steps; x < end; x++) {
      const Units<kBits> units(cells.take(Units<kBits>::kBlockBytes), column);
      const auto add = [&](auto widened) {
        UNROLLED (c, C) {
          const Floats scale = load(cells.scales + column + c * kLanes);
          UNROLLED (r, R) {
            const Floats product = fma(to_floats(widened(r, c)), splat(x->short_scales[r]), splat(x->sums[r]));
            sums[r][c] = fma(product, scale, sums[r][c]);
          }
        }
      };
      UNROLLED (line, kNibbles ? Wide::kOtherLines : prefetches(C))
        ahead.advance();
      if (__builtin_expect(read<uint64_t>(x->is_heavy) & heavy_rows, 0)) {
        add([&](int r, int c) { return multiply_heavy(units, c, x->values + r * kBlock, table, factors); });
      } else {
        Sums dots[R][C];
        multiply(units, x->values, table, ahead, dots);
        add([&](int r, int c) { return dot_pairs(Ints{}, (Ints)dots[r][c], factors); });
      }
      if (cells.have_offsets())
        UNROLLED (c, C) {
          const Floats offset = load(cells.scales + kPanel + column + c * kLanes) * inverse;
          UNROLLED (r, R)
            sums[r][c] = fma(offset, splat(x->sums[r]), sums[r][c]);
        }
    }
    finish(t, sums, factor);
  }
};

} // namespace
} // namespace tsllm
