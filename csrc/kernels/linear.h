// Activations times a panel of weights. Each output adds its products in input order whatever the
// tile's shape, so a row's result does not depend on its neighbours.
#pragma once

namespace tsllm {
namespace {

// Asks for the weights that come next, a few lines with each part of the work.
struct Prefetcher {
  const uint8_t* next;
  int step;
  INLINE void advance() {
    prefetch(next);
    next += step;
  }
};

// Bytes ahead that cover memory's latency when a panel is read only once. Further measured slower.
constexpr int prefetch_distance(int format) { return is_quantized(format) ? 2048 : 1024; }

struct Tile {
  const uint8_t* cells;
  const void* input;
  const int8_t* levels;
  int blocks, group;
  int column; // within the panel
  const float* bias;
  float* out;
  size_t out_stride;
  bool accumulate;
  float scale;
  const Target* targets;
  Prefetcher ahead;
};

template <int R, int C> INLINE void finish(const Tile& tile, const Floats (&sums)[R][C]) {
  const Tile t = tile; // a copy that the stores below cannot change, so that it is read once
  Floats bias[C];
  UNROLLED (c, C)
    bias[c] = t.bias ? load(t.bias + t.column + c * kLanes) : Floats{};
  UNROLLED (r, R) {
    const Target target = t.targets ? t.targets[r] : Target{r, t.scale};
    float* out = t.out + target.row * t.out_stride + t.column;
    UNROLLED (c, C) {
      const Floats y = (sums[r][c] + bias[c]) * target.scale;
      store(out + c * kLanes, t.accumulate ? y + load(out + c * kLanes) : y);
    }
  }
}

// Input `part` of the unit at p, for kLanes outputs.
template <int Format> INLINE Floats float_weights(const uint8_t* p, int part) {
  if constexpr (Format == TSLLM_F32)
    return read<Floats>(p);
  else if constexpr (Format == TSLLM_F16)
    return load((const Half*)p);
  else
    return (Floats)(part ? read<Words>(p) & 0xffff0000u : read<Words>(p) << 16);
}

template <int Format, int R, int C> __attribute__((noinline)) void float_tile(const Tile& t) {
  constexpr int kUnit = unit_bytes(Format), kParts = Format == TSLLM_BF16 ? 2 : 1;
  Floats sums[R][C] = {};
  Prefetcher ahead = t.ahead;
  const uint8_t* w = t.cells + t.column * kUnit;
  const FloatBlock* x = (const FloatBlock*)t.input;
  for (int block = 0; block < t.blocks; block++, x += kFloatTileRows) {
    NO_UNROLL
    for (int k = 0; k < kBlock; k += kParts, w += kPanel * kUnit) {
      UNROLLED (line, kPanel * kUnit / kLine)
        ahead.advance();
      UNROLLED (part, kParts) {
        Floats weights[C];
        UNROLLED (c, C)
          weights[c] = float_weights<Format>(w + c * kLanes * kUnit, part);
        UNROLLED (r, R) {
          const Floats input = splat(x[r].values[k + part]);
          UNROLLED (c, C)
            sums[r][c] = fma(weights[c], input, sums[r][c]);
        }
      }
    }
  }
  finish(t, sums);
}

// The vector type is a parameter so that dot_bf16() need exist only where this is used.
template <int R, int C, class Pairs = Ints> __attribute__((noinline)) void bf16_tile(const Tile& t) {
  Floats sums[R][C] = {};
  Prefetcher ahead = t.ahead;
  const uint8_t* w = t.cells + t.column * 4;
  const Bf16Block* x = (const Bf16Block*)t.input;
  for (int block = 0; block < t.blocks; block++, x += kFloatTileRows) {
    NO_UNROLL
    for (int k = 0; k < kBlock; k += 2, w += kPanel * 4) {
      UNROLLED (line, kPanel * 4 / kLine)
        ahead.advance();
      Pairs weights[C];
      UNROLLED (c, C)
        weights[c] = read<Pairs>(w + c * kLanes * 4);
      UNROLLED (r, R) {
        const Ints input = splat(read<int32_t>(x[r].values + k));
        UNROLLED (c, C)
          sums[r][c] = dot_bf16(sums[r][c], weights[c], input);
      }
    }
  }
  finish(t, sums);
}

// Inputs 4 * quad to 4 * quad + 3 of a block, for kLanes outputs.
template <int Format> INLINE Weights int_weights(const uint8_t* units, int quad, Ints table) {
  if constexpr (is_8_bit(Format)) {
    return prepare(read<Ints>(units + quad * kPanel * 4));
  } else {
    const Words both = read<Words>(units + quad / 2 * kPanel * 4);
    return prepare(int4_levels(table, (Ints)((quad % 2 ? both >> 4 : both) & 0x0f0f0f0f)));
  }
}

template <int R, int C> INLINE void start_dots(const Int8Block* x, Ints (&dots)[R][C]) {
  UNROLLED (r, R)
    UNROLLED (c, C) {
      dots[r][c] = splat(kUnsignedWeights ? x[r].offset : 0);
    }
}

template <int Format, int R, int C>
INLINE void dot_block(const uint8_t* units, const Int8Block* x, Ints table, Prefetcher& ahead, Ints (&dots)[R][C]) {
  constexpr int kQuads = kBlock / 4, kLinesPerQuad = kPanel * value_bytes(Format) / kQuads / kLine;
  UNROLLED (quad, kQuads) {
    UNROLLED (line, kLinesPerQuad)
      ahead.advance();
    if constexpr (Format == TSLLM_INT8_ROTATED && R == 1 && !kUnsignedWeights) {
      // These weights stay within 127 as inputs do, so the two may change places, and only the input is prepared.
      const Weights input = prepare(splat(read<int32_t>(x->values + 4 * quad)));
      UNROLLED (c, C)
        dots[0][c] = dot(dots[0][c], input, read<Ints>(units + (quad * kPanel + c * kLanes) * 4));
      continue;
    }
    Weights weights[C];
    UNROLLED (c, C)
      weights[c] = int_weights<Format>(units + c * kLanes * 4, quad, table);
    UNROLLED (r, R) {
      const Ints input = splat(read<int32_t>(x[r].values + 4 * quad));
      UNROLLED (c, C)
        dots[r][c] = dot(dots[r][c], weights[c], input);
    }
  }
}

// Beside its eight dot products, a block takes one multiplication for the inputs' scale, and a group one for the
// weights'. They compete for the same units.
template <int Format, int R, int C> __attribute__((noinline)) void int_tile(const Tile& t) {
  const Ints table = is_4_bit(Format) ? level_table(t.levels) : Ints{};
  Floats sums[R][C] = {};
  Prefetcher ahead = t.ahead;
  const uint8_t* next = t.cells;
  const Int8Block *x = (const Int8Block*)t.input, *end = x + t.blocks * kInt8TileRows;
  while (x < end) {
    const Half* scales = (const Half*)next + t.column;
    next += kPanel * scale_count(Format) * sizeof(Half);
    UNROLLED (line, scale_count(Format))
      ahead.advance();
    Floats parts[R][C] = {};
    float inputs[R] = {};
    int left = t.group;
    NO_UNROLL
    do {
      Ints dots[R][C];
      start_dots(x, dots);
      dot_block<Format>(next + t.column * 4, x, table, ahead, dots);
      UNROLLED (r, R) {
        UNROLLED (c, C)
          parts[r][c] = fma(to_floats(dots[r][c]), splat(x[r].scale), parts[r][c]);
        inputs[r] += x[r].sum;
      }
      next += kPanel * value_bytes(Format), x += kInt8TileRows;
    } while (--left);
    UNROLLED (c, C) {
      const Floats scale = load(scales + c * kLanes);
      UNROLLED (r, R) {
        sums[r][c] = fma(parts[r][c], scale, sums[r][c]);
        if constexpr (Format == TSLLM_INT4_OFFSET)
          sums[r][c] = fma(load(scales + kPanel + c * kLanes), splat(inputs[r]), sums[r][c]);
      }
    }
  }
  finish(t, sums);
}

// For int8 whose blocks share their scales in pairs, as its inputs' do: two multiplications for 16 dot products.
template <int R, int C> __attribute__((noinline)) void pair_tile(const Tile& t) {
  Floats sums[R][C] = {};
  Prefetcher ahead = t.ahead;
  const uint8_t* next = t.cells;
  const Int8Block *x = (const Int8Block*)t.input, *end = x + t.blocks * kInt8TileRows;
  for (; x < end; x += 2 * kInt8TileRows, next += cell_bytes(TSLLM_INT8, 2)) {
    ahead.advance();
    Ints dots[R][C];
    start_dots(x, dots);
    NO_UNROLL // or the compiler issues all the prefetches in one burst
    for (int half = 0; half < 2; half++)
      dot_block<TSLLM_INT8_ROTATED>(next + cell_bytes(TSLLM_INT8, half) + t.column * 4, x + half * kInt8TileRows,
                                    Ints{}, ahead, dots);
    UNROLLED (c, C) {
      const Floats scale = load((const Half*)next + t.column + c * kLanes);
      UNROLLED (r, R)
        sums[r][c] = fma(to_floats(dots[r][c]), scale * x[r].scale, sums[r][c]);
    }
  }
  finish(t, sums);
}

// With several passes over this panel, each fetches its share of the next one, so that memory stays busy throughout.
INLINE const uint8_t* first_prefetched(const LinearTask& task, int passes) {
  const Matrix& m = *task.matrix;
  const uint8_t* cells = m.cells + task.panel * m.panel_bytes;
  const int distance = prefetch_distance(m.format);
  if (passes > 1)
    return task.next ? task.next : cells + m.panel_bytes;
  for (int at = 0; task.next && at < distance; at += kLine)
    prefetch(task.next + at);
  return cells + distance;
}

template <int Format> INLINE Tile tile_at(const LinearTask& task, int row, int column, Prefetcher ahead) {
  const Matrix& m = *task.matrix;
  return {m.cells + task.panel * m.panel_bytes,
          (const uint8_t*)task.input.data + size_t(task.first_row + row) * m.blocks * block_bytes(input_kind(Format)),
          m.levels,
          m.blocks,
          m.group,
          column,
          m.bias ? m.bias + task.panel * kPanel : nullptr,
          task.out + (task.targets ? 0 : row * task.out_stride),
          task.out_stride,
          task.accumulate,
          task.scale,
          task.targets ? task.targets + row : nullptr,
          ahead};
}

template <int Format> void linear_in(const LinearTask& task) {
  constexpr bool kQuantized = is_quantized(Format);
  constexpr int kRows = kQuantized ? kInt8TileRows : kFloatTileRows;
  constexpr auto vectors = kQuantized ? int8_tile_vectors : float_tile_vectors;
  const size_t panel_bytes = task.matrix->panel_bytes;
  const int passes = ceil_div(task.rows, kRows) * (kPanel / kLanes / vectors(min(task.rows, kRows)));
  Prefetcher ahead = {first_prefetched(task, passes), ceil_div(kLine, passes)};

  for (int row = 0; row < task.rows; row += kRows) {
    with_count<kRows>(task.rows - row, [&](auto rows) {
      constexpr int R = decltype(rows)::value, C = vectors(R);
      for (int column = 0; column < kPanel; column += C * kLanes) {
        const Tile tile = tile_at<Format>(task, row, column, ahead);
        if constexpr (Format == TSLLM_INT8_ROTATED)
          pair_tile<R, C>(tile);
        else if constexpr (kQuantized)
          int_tile<Format, R, C>(tile);
        else if constexpr (Format == TSLLM_BF16_DOT)
          bf16_tile<R, C>(tile);
        else
          float_tile<Format, R, C>(tile);
        ahead.next += panel_bytes / kLine * ahead.step;
      }
    });
  }
}

void linear(const LinearTask& task) {
  switch (task.matrix->format) {
  case TSLLM_F32: return linear_in<TSLLM_F32>(task);
  case TSLLM_F16: return linear_in<TSLLM_F16>(task);
  case TSLLM_BF16: return linear_in<TSLLM_BF16>(task);
  case TSLLM_INT8_ROTATED:
    return task.matrix->group == 2 ? linear_in<TSLLM_INT8_ROTATED>(task) : linear_in<TSLLM_INT8>(task);
  case TSLLM_INT8: return linear_in<TSLLM_INT8>(task);
  case TSLLM_INT4: return linear_in<TSLLM_INT4>(task);
  case TSLLM_INT4_OFFSET: return linear_in<TSLLM_INT4_OFFSET>(task);
  case TSLLM_BF16_DOT: return linear_in<kBf16Dots ? TSLLM_BF16_DOT : TSLLM_BF16>(task);
  }
}

} // namespace
} // namespace tsllm
