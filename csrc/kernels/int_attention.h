// Attention over a cache of integers, laid out as attention.h's is. Both products multiply pairs of 16-bit
// integers, which takes half the instructions of floats. An int8 cache is widened as it is read, so queries and
// weights keep 16 bits. Integer sums are exact, and so the same in any tile.
#pragma once

namespace tsllm {
namespace {

// Queries and 16-bit keys are scaled to this length, so that no dot product can overflow.
constexpr float kLongest = 32700;
// Values and a segment's weights in all are kept to these, for the same reason.
template <class T> constexpr float kLargestValue = sizeof(T) == 1 ? 127 : 1023;
constexpr float kMostWeight = (1 << 21) - kSegment, kLargestWeight = 32767;

// A few channels of a key are far larger than the rest. A Walsh-Hadamard transform of each 16 or 64, applied to
// queries too, spreads them out and leaves every dot product as it was.
template <int Size> INLINE void mix_channels(const float* x, float* out) {
  Floats v[Size / kLanes];
  UNROLLED (i, Size / kLanes)
    v[i] = load(x + i * kLanes) * (Size == 64 ? 0.125f : 0.25f);
  hadamard(v);
  UNROLLED (i, Size / kLanes)
    store(out + i * kLanes, v[i]);
}

void spread(const float* x, int size, float* out) {
  int at = 0;
  for (; at + 64 <= size; at += 64)
    mix_channels<64>(x + at, out + at);
  for (; at + 16 <= size; at += 16)
    mix_channels<16>(x + at, out + at);
  for (; at < size; at++)
    out[at] = x[at];
}

INLINE float length_of(const float* x, int size) {
  Floats squares = {};
  for (int i = 0; i < size; i += kLanes) {
    const Floats v = load_some(x + i, size - i);
    squares = fma(v, v, squares);
  }
  return __builtin_sqrtf(sum_lanes(squares)[0]);
}

INLINE float magnitude_of(const float* x, int size) {
  Floats top = {};
  for (int i = 0; i < size; i += kLanes)
    top = max(top, abs(load_some(x + i, size - i)));
  return max_lanes(top)[0];
}

// Writes whole vectors, and returns the scale. That is finite, because a masked value is multiplied by zero.
template <class T> INLINE float round_row(const float* x, int size, float extent, float limit, T* out) {
  const float bounded = max(min(extent, 1e30f), 1e-15f);
  for (int i = 0; i < size; i += kLanes)
    store_narrow(out + i, nearest(load_some(x + i, size - i) * (limit / bounded)));
  return bounded * (1 / limit);
}

// The integers take the first half of the query's place, and their scale its last float.
void pack_query(float* query, int head_dim, int kv_format) {
  int16_t packed[kMostIntegerHead];
  if (kv_format == TSLLM_INT8)
    spread(query, head_dim, query);
  const float scale = round_row(query, head_dim, length_of(query, head_dim), kLongest, packed);
  __builtin_memcpy(query, packed, round_up(head_dim, 2) * sizeof(int16_t));
  query[head_dim - 1] = scale;
}

// Values are written one by one, since the other of a pair may be another thread's.
template <class T> void write_int_kv(T* keys, int width, int slot, const float* key, const float* value, int head_dim) {
  T *values = keys + kKvBlock * width + slot / 2 * 2 * width + slot % 2, row[kMostIntegerHead];
  float* scales = (float*)(keys + 2 * kKvBlock * width);
  if constexpr (sizeof(T) == 1) {
    float mixed[kMostIntegerHead];
    spread(key, head_dim, mixed);
    scales[slot] = round_row(mixed, head_dim, magnitude_of(mixed, head_dim), 127, row);
  } else {
    scales[slot] = round_row(key, head_dim, length_of(key, head_dim), kLongest, row);
  }
  for (int d = 0; d < head_dim; d += 2)
    __builtin_memcpy(keys + d * kKvBlock + 2 * slot, row + d, 2 * sizeof(T));
  scales[kKvBlock + slot] = round_row(value, head_dim, magnitude_of(value, head_dim), kLargestValue<T>, row);
  for (int d = 0; d < head_dim; d++)
    values[2 * d] = row[d];
}

template <class T> INLINE const float* scales_of(const Pieces<T>& pieces, int key, int width, bool of_values) {
  const int block = min(key / kKvBlock - pieces.first_block, pieces.count - 1);
  return (const float*)(pieces.piece[block] + 2 * kKvBlock * width) + of_values * kKvBlock + key % kKvBlock;
}

// Without the queries' own scales.
template <class T, int R, int C>
INLINE void score_int_keys(const Pieces<T>& pieces, int key, const float* const (&queries)[R], int head_dim, int width,
                           float (*scores)[kSegment + kKeysAtOnce]) {
  const T *keys[C], *ahead[C];
  const float* scales[C];
  UNROLLED (c, C) {
    const int first = key + c * kLanes;
    keys[c] = pieces.keys(first) + first % kKvBlock;
    ahead[c] = pieces.keys(first, kBlocksAhead);
    scales[c] = scales_of(pieces, first, width, false);
    if (R < kQueryRows) {
      prefetch(scales[c]);
      prefetch(scales[c] + kKvBlock);
    }
  }
  Ints sums[R][C] = {};
  for (int pair = 0; pair < ceil_div(head_dim, 2); pair++) {
    Ints k[C];
    UNROLLED (c, C) {
      k[c] = load_pairs(keys[c] + pair * 2 * kKvBlock);
      if (R < kQueryRows && c * kLanes % kKvBlock == 0)
        prefetch(ahead[c] + pair * 2 * kKvBlock);
    }
    UNROLLED (r, R) {
      const Ints q = splat(read<int32_t>(queries[r] + pair));
      UNROLLED (c, C)
        sums[r][c] = dot_pairs(sums[r][c], k[c], q);
    }
  }
  UNROLLED (c, C) {
    const Floats scale = load(scales[c]);
    UNROLLED (r, R)
      store(scores[r] + key + c * kLanes, to_floats(sums[r][c]) * scale);
  }
}

// 2^x to one part in 10,000, which is finer than the weights are rounded. Below -80 it is exactly zero.
INLINE Floats rough_exp2(Floats x) {
  const Floats shifted = x + kRounder, r = x - (shifted - kRounder);
  const Floats p =
      fma(fma(fma(splat(0.05517167f), r, splat(0.24261113f)), r, splat(0.69326099f)), r, splat(0.99992807f));
  return x < -80.0f ? Floats{} : (Floats)((Words)p + ((Words)shifted << 23));
}

// Turns one query's scores into weights times the values' scales. Returns the sum of the weights, and the unit in which
// the products are to be rounded.
INLINE float soften_row(float* scores, const float* value_scales, int from, int to, Floats top, float slope,
                        float& unit) {
  Floats sum = {}, total = {}, heaviest = {};
  for (long key = from; key < to; key += kLanes) {
    const Floats weight = rough_exp2((load(scores + key) - top) * slope), scaled = weight * load(value_scales + key);
    store(scores + key, scaled);
    sum += weight;
    total += scaled;
    heaviest = max(heaviest, scaled);
  }
  const float least = max(max_lanes(heaviest)[0] * (1 / kLargestWeight), 1e-36f);
  unit = max(sum_lanes(total)[0] * (1 / kMostWeight), least);
  return sum_lanes(sum)[0];
}

// Turns each query's scores into integer weights that include the values' scales. Each pass takes all the queries,
// so that none waits for its own sums across lanes.
template <int R>
INLINE void soften_to_ints(const Queries<R>& tile, const AttentionTask& task, int from, int to,
                           float (*scores)[kSegment + kKeysAtOnce], const float* value_scales,
                           int16_t (*weights)[kSegment], float (&weight_scales)[R]) {
  constexpr float kLog2E = 1.44269504f;
  const int width = task.kv.width;
  float scales[R];
  for (int r = 0; r < R; r++) {
    scales[r] = tile.query[r][task.head_dim - 1];
    if (task.bias) {
      add_position_bias(task, tile.first + r, scores[r], from, to, scales[r]);
      scales[r] = 1;
    }
    if (task.softcap > 0) {
      for (int key = from; key < to; key += kLanes)
        store(scores[r] + key, load(scores[r] + key) * scales[r]);
      soft_cap(scores[r] + from, to - from, task.softcap);
      scales[r] = 1;
    }
    mask_scores(scores[r], from, to, tile.begins[r], tile.ends[r]);
  }
  Floats tops[R], inverses[R];
  find_tops(scores, from, to, tops);
  NO_UNROLL
  for (int r = 0; r < R; r++) {
    float* statistics = tile.partials + r * (width + kPartialExtra) + width;
    statistics[kPartialMax] = tops[r][0] * scales[r];
    statistics[kPartialSum] =
        soften_row(scores[r], value_scales, from, to, tops[r], scales[r] * kLog2E, weight_scales[r]);
  }
  UNROLLED (r, R)
    inverses[r] = splat(1 / weight_scales[r]);
  for (long key = from; key < to; key += kLanes)
    UNROLLED (r, R) // the low half of such a sum is the nearest integer
      store_narrow(weights[r] + key, (Ints)fma(load(scores[r] + key), inverses[r], splat(kRounder)));
}

template <class T, int R, int C>
INLINE void sum_int_values(const Pieces<T>& pieces, int begin, int end, int width, int dimension,
                           const int16_t (*weights)[kSegment], const float (&scales)[R], float* partials) {
  Ints sums[R][C] = {};
  for (int key = begin / 2 * 2; key < end;) {
    const int offset = key % kKvBlock * width + 2 * dimension;
    const T* values = pieces.values(key) + offset;
    const T* ahead = pieces.values(key, kBlocksAhead) + offset;
    const int stop = min(end, round_up(key + 1, kKvBlock));
    for (; key < stop; key += 2, values += 2 * width, ahead += 2 * width) {
      Ints v[C];
      UNROLLED (c, C) {
        v[c] = load_pairs(values + 2 * c * kLanes);
        if (R < kQueryRows && 2 * c * kLanes * sizeof(T) % kLine == 0)
          prefetch(ahead + 2 * c * kLanes);
      }
      UNROLLED (r, R) {
        const Ints weight = splat(read<int32_t>(weights[r] + key));
        UNROLLED (c, C)
          sums[r][c] = dot_pairs(sums[r][c], v[c], weight);
      }
    }
  }
  UNROLLED (r, R)
    UNROLLED (c, C) {
      store(partials + r * (width + kPartialExtra) + dimension + c * kLanes, to_floats(sums[r][c]) * scales[r]);
    }
}

template <class T, int R> __attribute__((noinline)) void attend_int_tile(const AttentionTask& task, int first_query) {
  constexpr int C = kAttentionVectors;
  const int width = task.kv.width;
  const Queries<R> tile(task, first_query);
  if (tile.see_nothing(width))
    return;
  const int begin = tile.begins[0], end = tile.ends[R - 1];
  const int from = begin / kKvBlock * kKvBlock, to = round_up(end, kLanes);
  const Pieces<T> pieces(task, begin, end);

  alignas(kLine) float scores[R][kSegment + kKeysAtOnce], value_scales[kSegment];
  alignas(kLine) int16_t weights[R][kSegment];
  float weight_scales[R];
  for (int key = from; key < end; key += kKeysAtOnce)
    score_int_keys<T, R, C>(pieces, key, tile.query, task.head_dim, width, scores);
  for (int key = from; key < to; key += kLanes)
    store(value_scales + key, load(scales_of(pieces, key, width, true)));
  soften_to_ints(tile, task, from, to, scores, value_scales, weights, weight_scales);
  int dimension = 0;
  for (; dimension + kKeysAtOnce <= width; dimension += kKeysAtOnce)
    sum_int_values<T, R, C>(pieces, begin, end, width, dimension, weights, weight_scales, tile.partials);
  for (; C > 2 && dimension + 2 * kLanes <= width; dimension += 2 * kLanes)
    sum_int_values<T, R, 2>(pieces, begin, end, width, dimension, weights, weight_scales, tile.partials);
  for (; dimension < width; dimension += kLanes)
    sum_int_values<T, R, 1>(pieces, begin, end, width, dimension, weights, weight_scales, tile.partials);
}

} // namespace
} // namespace tsllm
