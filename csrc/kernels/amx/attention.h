// Attention over a cache of integers in AMX's tile registers. They multiply bytes, so each 16-bit integer is split into
// a signed high byte and an unsigned low one. The four products of those add up to exactly the sums of
// int_attention.h, whose softmax this shares, so tiles and vectors give the same bits.
#pragma once

namespace tsllm {
namespace {

constexpr int kMostTileQueries = 3 * kTileRows, kMostTileHead = 512;
constexpr int kTileDepth = 64, kTilePairs = kTileDepth / 2; // integers in a tile's row, and their pairs

// Registers 0 to 2 are the sums with no, one and two high bytes, 4 and 5 the rows' bytes, and 6 and 7 the columns'.
constexpr TileShapes kAttentionShapes(4, kTileRows, kTileDepth);

// 64 integers of 16 rows or columns. Each word has pair i and pair i + 16, in the same order on both sides.
struct BytePlanes {
  Words low[kTileRows], high[kTileRows];

  INLINE void set(int line, Ints first, Ints second) {
    const Words a = (Words)first, b = (Words)second;
    low[line] = (a & 0x00ff00ffu) | (b << 8 & 0xff00ff00u);
    high[line] = (a >> 8 & 0x00ff00ffu) | (b & 0xff00ff00u);
  }
  // `pair(i)` gives that pair of each column.
  template <class Pair> INLINE void set_columns(Pair pair) {
    for (int line = 0; line < kTileRows; line++)
      set(line, pair(line), pair(kTileRows + line));
  }
  INLINE void set_row(int row, const int16_t* x) { set(row, load_pairs(x), load_pairs(x + kTilePairs)); }
};

// Calls take(row, sums) with the products of a tile of rows and 16 columns. A cache of int8 has only low bytes, which
// are signed. Sums wrap, and the true ones fit.
template <class T, class Take>
INLINE void multiply_planes(const BytePlanes* rows, const BytePlanes* columns, int begin, int end, int count,
                            Take take) {
  constexpr bool kWide = sizeof(T) == 2;
  zero_tile<0>(), zero_tile<1>(), zero_tile<2>();
  for (int i = begin; i < end; i++) {
    load_tile<4>(rows[i].low, kLine);
    load_tile<6>(columns[i].low, kLine);
    dot_byte_tiles<0, 4, 6, false, !kWide>();
    load_tile<5>(rows[i].high, kLine);
    dot_byte_tiles<1, 5, 6, true, !kWide>();
    if (kWide) {
      load_tile<7>(columns[i].high, kLine);
      dot_byte_tiles<2, 5, 7, true, true>();
      dot_byte_tiles<1, 4, 7, false, true>();
    }
  }
  Words sums[3][kTileRows];
  store_tile<0>(sums[0], kLine), store_tile<1>(sums[1], kLine);
  if (kWide)
    store_tile<2>(sums[2], kLine);
  for (int row = 0; row < count; row++)
    take(row, to_floats((Ints)(sums[0][row] + (sums[1][row] << 8) + (kWide ? sums[2][row] << 16 : Words{}))));
}

// Up to kMostTileQueries queries, over the keys from `begin` to `end` that any of them sees.
template <class T> class TileAttention {
public:
  TileAttention(const AttentionTask& task, int first, int count, int begin, int end)
      : task_(task), first_(first), count_(count), width_(task.kv.width), from_(begin / kKvBlock * kKvBlock),
        to_(round_up(end, kKvBlock)), pieces_(task, begin, end) {}

  void run() {
    score();
    soften();
    sum_values();
  }

private:
  void score() {
    const int pairs = ceil_div(task_.head_dim, 2), depths = ceil_div(pairs, kTilePairs);
    BytePlanes queries[kMostTileQueries / kTileRows][kMostTileHead / kTileDepth], keys[kMostTileHead / kTileDepth];
    for (int q = 0; q < count_; q++) {
      const float* packed = Queries<1>(task_, first_ + q).query[0];
      const auto some = [&](int pair) { return pair < pairs ? (Ints)load_some(packed + pair, pairs - pair) : Ints{}; };
      for (int i = 0; i < depths; i++)
        queries[q / kTileRows][i].set(q % kTileRows, some(i * kTilePairs), some(i * kTilePairs + kLanes));
    }
    for (int key = from_; key < to_; key += kKvBlock) {
      const T* block = pieces_.keys(key);
      for (int i = 0; i < depths; i++)
        keys[i].set_columns([&](int pair) {
          pair += i * kTilePairs;
          return pair < pairs ? load_pairs(block + pair * 2 * kKvBlock) : Ints{};
        });
      const Floats scales = load(scales_of(pieces_, key, width_, false));
      store(value_scales_ + key, load(scales_of(pieces_, key, width_, true)));
      for (int q = 0; q < count_; q += kTileRows)
        multiply_planes<T>(queries[q / kTileRows], keys, 0, depths, min(kTileRows, count_ - q),
                           [&](int row, Floats sums) { store(scores_[q + row] + key, sums * scales); });
    }
  }

  void soften() {
    for (int q = 0; q < count_; q += kQueryRows)
      with_count<kQueryRows>(count_ - q, [&](auto rows) {
        constexpr int R = decltype(rows)::value;
        alignas(kLine) int16_t weights[R][kSegment] = {};
        float scales[R];
        soften_to_ints(Queries<R>(task_, first_ + q), task_, from_, to_, scores_ + q, value_scales_, weights, scales);
        for (int r = 0; r < R; r++) {
          weight_scales_[q + r] = scales[r];
          for (int i = from_ / kTileDepth; i < ceil_div(to_, kTileDepth); i++)
            weights_[(q + r) / kTileRows][i].set_row((q + r) % kTileRows, weights[r] + i * kTileDepth);
        }
      });
  }

  void sum_values() {
    const int begin = from_ / kTileDepth, end = ceil_div(to_, kTileDepth), stride = width_ + kPartialExtra;
    BytePlanes values[kSegment / kTileDepth];
    for (int dimension = 0; dimension < width_; dimension += kLanes) {
      for (int i = begin; i < end; i++)
        values[i].set_columns([&](int pair) {
          const int key = i * kTileDepth + 2 * pair;
          const bool is_held = key >= from_ && key < to_;
          return is_held ? load_pairs(pieces_.values(key) + key % kKvBlock * width_ + 2 * dimension) : Ints{};
        });
      float* out = task_.partials + first_ * stride + dimension;
      for (int q = 0; q < count_; q += kTileRows)
        multiply_planes<T>(
            weights_[q / kTileRows], values, begin, end, min(kTileRows, count_ - q),
            [&](int row, Floats sums) { store(out + (q + row) * stride, sums * weight_scales_[q + row]); });
    }
  }

  const AttentionTask& task_;
  const int first_, count_, width_, from_, to_;
  const Pieces<T> pieces_;
  alignas(kLine) float scores_[kMostTileQueries][kSegment + kKeysAtOnce], value_scales_[kSegment];
  float weight_scales_[kMostTileQueries];
  BytePlanes weights_[kMostTileQueries / kTileRows][kSegment / kTileDepth];
};

// Takes as many of the task's first queries as are worth a tile, and returns their number.
int amx_attend(const AttentionTask& task) {
  const int queries = task.tokens * task.group;
  if (!is_integer_kv(task.kv.format) || task.head_dim > kMostTileHead || queries < kTileRows)
    return 0;
  const ConfiguredTiles configured(kAttentionShapes);
  int first = 0;
  for (int count; queries - first >= kTileRows; first += count) {
    count = min(kMostTileQueries, queries - first);
    const int begin = Queries<1>(task, first).begins[0], end = Queries<1>(task, first + count - 1).ends[0];
    if (begin >= end)
      for (int q = first; q < first + count; q++)
        Queries<1>(task, q).see_nothing(task.kv.width);
    else if (task.kv.format == TSLLM_INT16)
      TileAttention<int16_t>(task, first, count, begin, end).run();
    else
      TileAttention<int8_t>(task, first, count, begin, end).run();
  }
  return first;
}

} // namespace
} // namespace tsllm
