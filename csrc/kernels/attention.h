// Attention over one segment of the paged cache, for prefill and decoding alike. A tile of queries
// that share a KV head reads each key and value once. A lane is a key while scores are computed
// and a dimension while values are summed, so no dot product crosses lanes.
#pragma once

namespace tsllm {
namespace {

constexpr int kQueryRows = 6;
constexpr int kKeysAtOnce = kAttentionVectors * kLanes;
constexpr int kBlocksAhead = 4; // how far prefetching runs ahead of reading

// The keys, then the values, of a segment's blocks, in the order that they are read.
template <class T> struct Pieces {
  const T* piece[2 * kSegment / kKvBlock + 2 * kBlocksAhead];
  int first_block, count;

  Pieces(const AttentionTask& task, int begin, int end)
      : first_block(begin / kKvBlock), count(ceil_div(end, kKvBlock) - first_block) {
    const int32_t* table = task.table + task.segment * (kSegment / kKvBlock) + first_block;
    for (int i = 0; i < count; i++) {
      piece[i] = (const T*)(task.kv.base + table[i] * task.kv.block_stride);
      piece[count + i] = piece[i] + kKvBlock * task.kv.width;
    }
    for (int i = 0; i < 2 * kBlocksAhead; i++)
      piece[2 * count + i] = piece[2 * count - 1];
  }
  // Past the last block these give other valid memory, whose scores are masked.
  const T* keys(int key, int ahead = 0) const { return piece[key / kKvBlock - first_block + ahead] + key % kKvBlock; }
  const T* values(int key, int ahead = 0) const { return piece[count + key / kKvBlock - first_block + ahead]; }
};

template <class T, int R>
INLINE void score_keys(const Pieces<T>& pieces, int key, const float* const (&queries)[R], int head_dim,
                       float (*scores)[kSegment + kKeysAtOnce]) {
  constexpr int C = kAttentionVectors;
  const T *keys[C], *ahead[C];
  UNROLLED (c, C) {
    keys[c] = pieces.keys(key + c * kLanes);
    ahead[c] = pieces.keys(key + c * kLanes, kBlocksAhead);
  }
  Floats sums[R][C] = {};
  for (int d = 0; d < head_dim; d++) {
    Floats k[C];
    UNROLLED (c, C) {
      k[c] = load(keys[c] + d * kKvBlock);
      if (R < kQueryRows && c * kLanes % kKvBlock == 0)
        prefetch(ahead[c] + d * kKvBlock);
    }
    UNROLLED (r, R) {
      const Floats q = splat(queries[r][d]);
      UNROLLED (c, C)
        sums[r][c] = fma(k[c], q, sums[r][c]);
    }
  }
  UNROLLED (r, R)
    UNROLLED (c, C)
      store(scores[r] + key + c * kLanes, sums[r][c]);
}

// Masks the scores in [from, to) that are outside [begin, end).
INLINE void mask_scores(float* scores, int from, int to, int begin, int end) {
  for (int key = from; key < min(begin, to); key++)
    scores[key] = -kInfinity;
  for (int key = max(end, from); key < to; key++)
    scores[key] = -kInfinity;
}

// Each query's largest score, in every lane. It is finite, for a query that sees nothing of this segment.
template <int R>
INLINE void find_tops(const float (*scores)[kSegment + kKeysAtOnce], int from, int to, Floats (&tops)[R]) {
  UNROLLED (r, R)
    tops[r] = splat(-3e38f);
  for (int key = from; key < to; key += kLanes)
    UNROLLED (r, R)
      tops[r] = max(tops[r], load(scores[r] + key));
  UNROLLED (r, R)
    tops[r] = max_lanes(tops[r]);
}

// Turns the scores in [from, to) into weights.
INLINE void soften(float* scores, int from, int to, Floats top, float* statistics) {
  Floats sum = {};
  for (int key = from; key < to; key += kLanes) {
    const Floats weight = exp(load(scores + key) - top);
    store(scores + key, weight);
    sum += weight;
  }
  statistics[kPartialMax] = top[0];
  statistics[kPartialSum] = sum_lanes(sum)[0];
}

template <class T, int R, int C>
INLINE void sum_values(const Pieces<T>& pieces, int begin, int end, int width, int dimension,
                       const float (*weights)[kSegment + kKeysAtOnce], float* partials) {
  Floats sums[R][C] = {};
  for (int key = begin; key < end;) {
    const int offset = key % kKvBlock * width + dimension;
    const T* values = pieces.values(key) + offset;
    const T* ahead = pieces.values(key, kBlocksAhead) + offset;
    for (const int stop = min(end, round_up(key + 1, kKvBlock)); key < stop; key++, values += width, ahead += width) {
      Floats v[C];
      UNROLLED (c, C) {
        v[c] = load(values + c * kLanes);
        if (R < kQueryRows && c * kLanes * sizeof(T) % kLine == 0)
          prefetch(ahead + c * kLanes);
      }
      UNROLLED (r, R) {
        const Floats weight = splat(weights[r][key]);
        UNROLLED (c, C)
          sums[r][c] = fma(v[c], weight, sums[r][c]);
      }
    }
  }
  UNROLLED (r, R)
    UNROLLED (c, C) {
      store(partials + r * (width + kPartialExtra) + dimension + c * kLanes, sums[r][c]);
    }
}

// Query `index`'s scores in [from, to) become scale * score + bias.
INLINE void add_position_bias(const AttentionTask& task, int index, float* scores, int from, int to, float scale) {
  const int offset = task.segment * kSegment - task.position - index / task.group;
  const float* bias = task.bias + index % task.group * task.bias_stride + offset;
  for (int key = from; key < to; key += kLanes)
    store(scores + key, fma(load(scores + key), splat(scale), load(bias + key)));
}

// A tile's queries, and the keys that each sees, counted from the segment's start.
template <int R> struct Queries {
  const float* query[R];
  int begins[R], ends[R];
  float* partials;
  int first;

  INLINE Queries(const AttentionTask& task, int first)
      : partials(task.partials + first * (task.kv.width + kPartialExtra)), first(first) {
    int token = first / task.group, head = first % task.group;
    for (int r = 0; r < R; r++) {
      const int position = task.position + token, start = task.segment * kSegment;
      query[r] = task.queries + token * task.token_stride + head * task.head_dim;
      begins[r] = task.window ? max(0, position + 1 - task.window - start) : 0;
      ends[r] = min(kSegment, (task.horizons ? task.horizons[token] : position) + 1 - start);
      if (++head == task.group)
        head = 0, token++;
    }
  }

  // If none of them sees a key, this also marks their rows as empty.
  INLINE bool see_nothing(int width) const {
    for (int r = 0; r < R; r++)
      partials[r * (width + kPartialExtra) + width + kPartialSum] = 0;
    return begins[0] >= ends[R - 1];
  }
};

template <class T, int R> __attribute__((noinline)) void attend_tile(const AttentionTask& task, int first_query) {
  const int width = task.kv.width, stride = width + kPartialExtra;
  const Queries<R> tile(task, first_query);
  if (tile.see_nothing(width))
    return;
  const auto& [queries, begins, ends, partials, first] = tile;
  const int begin = begins[0], end = ends[R - 1];
  const Pieces<T> pieces(task, begin, end);
  alignas(kLine) float scores[R][kSegment + kKeysAtOnce];
  const int from = begin / kKvBlock * kKvBlock, to = round_up(end, kLanes);
  for (int key = from; key < end; key += kKeysAtOnce)
    score_keys<T, R>(pieces, key, queries, task.head_dim, scores);
  for (int r = 0; r < R && task.bias; r++)
    add_position_bias(task, first + r, scores[r], from, to, 1);
  for (int r = 0; r < R && task.softcap > 0; r++)
    soft_cap(scores[r] + from, to - from, task.softcap);
  for (int r = 0; r < R; r++)
    mask_scores(scores[r], from, to, begins[r], ends[r]);
  Floats tops[R];
  find_tops(scores, from, to, tops);
  for (int r = 0; r < R; r++)
    soften(scores[r], from, to, tops[r], partials + r * stride + width);
  int dimension = 0;
  for (; dimension + kKeysAtOnce <= width; dimension += kKeysAtOnce)
    sum_values<T, R, kAttentionVectors>(pieces, begin, end, width, dimension, scores, partials);
  for (; kAttentionVectors > 2 && dimension + 2 * kLanes <= width; dimension += 2 * kLanes)
    sum_values<T, R, 2>(pieces, begin, end, width, dimension, scores, partials);
  for (; dimension < width; dimension += kLanes)
    sum_values<T, R, 1>(pieces, begin, end, width, dimension, scores, partials);
}

// A row whose sum is zero is empty, and the rest of it means nothing.
void merge(float* total, const float* partial, int width) {
  if (partial[width + kPartialSum] == 0)
    return;
  if (total[width + kPartialSum] == 0) {
    for (int d = 0; d < width + kPartialExtra; d += kLanes)
      store(total + d, load(partial + d));
    return;
  }
  const float top = max(total[width + kPartialMax], partial[width + kPartialMax]);
  const Floats keep = exp(splat(total[width + kPartialMax] - top));
  const Floats take = exp(splat(partial[width + kPartialMax] - top));
  for (int d = 0; d < width; d += kLanes)
    store(total + d, fma(load(total + d), keep, load(partial + d) * take));
  total[width + kPartialMax] = top;
  total[width + kPartialSum] = total[width + kPartialSum] * keep[0] + partial[width + kPartialSum] * take[0];
}

// Kept finite, because a masked key's value is multiplied by zero rather than skipped.
INLINE void store_cached(Half* p, Floats x) { store(p, clamp(x, 65504.0f)); }
INLINE void store_cached(float* p, Floats x) { store(p, x); }

template <class T>
void write_float_kv(T* keys, int width, int slot, const float* key, const float* value, int head_dim) {
  T* values = keys + (kKvBlock + slot) * width;
  for (int d = 0; d < head_dim; d += kLanes) {
    const int n = min(kLanes, head_dim - d);
    T narrow[kLanes];
    store_cached(narrow, load_some(key + d, n));
    for (int i = 0; i < n; i++)
      keys[(d + i) * kKvBlock + slot] = narrow[i];
    store_cached(values + d, load_some(value + d, n));
  }
}

} // namespace
} // namespace tsllm
