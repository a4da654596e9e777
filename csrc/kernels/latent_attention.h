// Latent attention over one segment of the paged cache, for prefill and decoding alike. All heads share each cached
// row, so even one token has a vector's worth of queries: a lane is a query while scores are computed and softened, and
// a dimension while values are summed. No sum crosses lanes, and so none depends on the other queries.
//
// A word is what one lane multiplies at once: a float, or a pair of 16-bit integers. The cache pairs two tokens, as the
// sum of values needs. For the scores, a few tokens at a time are copied with two dimensions paired instead.
#pragma once

namespace tsllm {
namespace {

constexpr int kStagedKeys = 2 * kAttentionVectors, kQueryVectors = kAttentionVectors > 2 ? 3 : 2;

// A 16-bit latent is a key and a value, so it keeps within kLongest and this. A segment's weights add up to the rest of
// 31 bits.
constexpr float kLargestLatent = 4095, kMostLatentWeight = (1 << 19) - kSegment;

template <class T> struct LatentFormat {
  static constexpr bool kIsInteger = false;
  using Word = float;
  using Vector = Floats;
};
struct IntegerLatent {
  static constexpr bool kIsInteger = true;
  using Word = int32_t;
  using Vector = Ints;
};
template <> struct LatentFormat<int16_t> : IntegerLatent {};
template <> struct LatentFormat<int8_t> : IntegerLatent {};

template <class F> INLINE void with_latent_type(int format, F f) {
  switch (format) {
  case TSLLM_F32: return f(float{});
  case TSLLM_F16: return f(Half{});
  case TSLLM_INT16: return f(int16_t{});
  case TSLLM_INT8: return f(int8_t{});
  }
}

INLINE Floats add_products(Floats sum, Floats a, Floats b) { return fma(a, b, sum); }
INLINE Ints add_products(Ints sum, Ints a, Ints b) { return dot_pairs(sum, a, b); }
INLINE Floats to_floats(Floats x) { return x; }
INLINE Floats load_words(const float* p) { return load(p); }
INLINE Floats load_words(const Half* p) { return load(p); }
INLINE Ints load_words(const int16_t* p) { return load_pairs(p); }
INLINE Ints load_words(const int8_t* p) { return load_pairs(p); }

INLINE Words low_halves(Ints a, Ints b) { return ((Words)a & 0xffffu) | (Words)b << 16; }
INLINE Words high_halves(Ints a, Ints b) { return (Words)a >> 16 | ((Words)b & 0xffff0000u); }

template <int Distance = kLanes / 2> INLINE void transpose(Words (&v)[kLanes]) {
  if constexpr (Distance > 0) {
    Ints is_upper;
    UNROLLED (i, kLanes)
      is_upper[i] = i & Distance ? -1 : 0;
    UNROLLED (i, kLanes)
      if (!(i & Distance)) {
        const Words a = v[i], b = v[i + Distance];
        v[i] = is_upper ? exchange<Distance>(b) : a;
        v[i + Distance] = is_upper ? b : exchange<Distance>(a);
      }
    transpose<Distance / 2>(v);
  }
}

template <class T> void write_latent_row(const LatentLayer& layer, T* block, int slot, float* row) {
  const int width = layer.rank + layer.rope;
  if constexpr (LatentFormat<T>::kIsInteger) {
    T rounded[kMostLatent], *to = block + slot / 2 * 2 * width + slot % 2;
    float* scales = (float*)(block + kKvBlock * width) + slot;
    for (int part = 0; part < 2; part++) {
      const int at = part * layer.rank, size = part ? layer.rope : layer.rank;
      if (sizeof(T) == 1)
        spread(row + at, size, row + at);
      const float limit = sizeof(T) == 1 ? 127 : kLargestLatent;
      const float extent = max(magnitude_of(row + at, size), length_of(row + at, size) * (limit / kLongest));
      scales[part * kKvBlock] = round_row(row + at, size, extent, limit, rounded + at);
    }
    for (int d = 0; d < width; d++) // one by one, since the other of a pair may be another thread's
      to[2 * d] = rounded[d];
  } else {
    for (int d = 0; d < width; d += kLanes)
      store_cached(block + slot * width + d, load(row + d));
  }
}

void write_latent(const LatentLayer& layer, int block, int slot, float* row) {
  with_latent_type(layer.format, [&](auto kind) {
    write_latent_row(layer, (decltype(kind)*)(layer.base + block * layer.block_stride), slot, row);
  });
}

// Each kLanes queries become a vector for each word, and then one for the scales of each part.
template <bool kIsInteger> void pack_latent_queries(const LatentLayer& layer, const LatentQueries& q, float* packed) {
  for (int first = 0; first < q.count; first += kLanes) {
    const int count = min(kLanes, q.count - first);
    float scales[2][kLanes] = {};
    for (int part = 0; part < 2; part++) {
      const int size = part ? layer.rope : layer.rank;
      const float* rows[kLanes];
      float factors[kLanes];
      for (int i = 0; i < count; i++) {
        float* row = q.rows[first + i] + part * layer.rank;
        if (layer.format == TSLLM_INT8)
          spread(row, size, row);
        const float unit = kIsInteger ? max(min(length_of(row, size), 1e30f), 1e-15f) * (1 / kLongest) : 1;
        rows[i] = row, factors[i] = 1 / unit, scales[part][i] = unit * q.scales[first + i];
      }
      for (int i = count; i < kLanes; i++)
        rows[i] = rows[0], factors[i] = factors[0];
      for (int d = 0; d < size; d += kLanes << kIsInteger) {
        Words words[kLanes];
        UNROLLED (i, kLanes)
          words[i] = kIsInteger ? low_halves(nearest(load(rows[i] + d) * factors[i]),
                                             nearest(load(rows[i] + d + kLanes) * factors[i]))
                                : read<Words>(rows[i] + d);
        transpose(words);
        UNROLLED (i, kLanes)
          write(packed + i * kLanes, words[i]);
        packed += kLanes * kLanes;
      }
    }
    __builtin_memcpy(packed, scales, sizeof scales);
    packed += 2 * kLanes;
  }
}

void pack_latent(const LatentLayer& layer, const LatentQueries& queries, float* packed) {
  (is_integer_kv(layer.format) ? pack_latent_queries<true> : pack_latent_queries<false>)(layer, queries, packed);
}

template <class T> class LatentSegment {
  using Word = typename LatentFormat<T>::Word;
  using Vector = typename LatentFormat<T>::Vector;
  static constexpr bool kIsInteger = LatentFormat<T>::kIsInteger;
  static constexpr int kPerWord = 1 + kIsInteger;

public:
  explicit LatentSegment(const LatentTask& task)
      : task_(task), count_(task.queries->count), rank_(task.layer.rank), width_(rank_ + task.layer.rope),
        stride_(rank_ + kPartialExtra) {
    for (int i = 0; i < kLatentQueries; i++)
      ends_[i] = min(kSegment, task.queries->positions[min(i, count_ - 1)] + 1 - task.segment * kSegment);
    end_ = ends_[count_ - 1];
    const int32_t* table = task.table + task.segment * (kSegment / kKvBlock);
    for (int i = 0, last = (end_ - 1) / kKvBlock; i <= last + 1; i++)
      blocks_[i] = (const T*)(task.layer.base + table[min(i, last)] * task.layer.block_stride);
  }

  void run() {
    const int vectors = ceil_div(count_, kLanes);
    for (int key = 0; key < end_; key += kStagedKeys) {
      stage(key);
      for (int first = 0; first < vectors; first += kQueryVectors)
        with_count<kQueryVectors>(vectors - first, [&](auto some) { score<decltype(some)::value>(key, first); });
    }
    for (int first = 0; first < count_; first += kLanes)
      soften(first);
    int dimension = 0;
    for (; dimension + kKeysAtOnce <= rank_; dimension += kKeysAtOnce)
      sum_columns<kAttentionVectors>(dimension);
    for (; dimension < rank_; dimension += 2 * kLanes)
      sum_columns<2>(dimension);
  }

private:
  // Of an even key, in a cache of integers.
  INLINE const T* row_of(int key) const { return blocks_[key / kKvBlock] + key % kKvBlock * width_; }
  INLINE const float* scales_of(int key) const {
    return (const float*)(blocks_[key / kKvBlock] + kKvBlock * width_) + key % kKvBlock;
  }

  // As [any][key][kLanes] words, so that a tile finds each at a fixed distance.
  INLINE void stage(int key) {
    const int width = width_;
    for (int k = 0; k < kStagedKeys; k += kPerWord) {
      const T* row = row_of(key + k);
      Word* to = staged_ + k * kLanes;
      for (int d = 0; d < width; d += kPerWord * kLanes, to += kStagedKeys * kLanes)
        if constexpr (kIsInteger) {
          const Ints a = load_pairs(row + 2 * d), b = load_pairs(row + 2 * (d + kLanes));
          write(to, low_halves(a, b));
          write(to + kLanes, high_halves(a, b));
        } else {
          store(to, load(row + d));
        }
    }
  }

  // The staged keys with V vectors of queries. The next block is prefetched meanwhile.
  template <int V> __attribute__((noinline)) void score(int key, int first_vector) {
    constexpr int K = kStagedKeys, kAheadBytes = K * kLanes * kPerWord * sizeof(T);
    const int words = width_ / kPerWord;
    const size_t apart = size_t(words + 2) * kLanes;
    const float *queries = task_.packed + first_vector * apart, *query_scales = queries + words * kLanes;
    const uint8_t* ahead = (const uint8_t*)row_of(key + kKvBlock);
    const Word* keys = staged_;
    if (kIsInteger) {
      prefetch(scales_of(key + kKvBlock));
      prefetch(scales_of(key + kKvBlock) + kKvBlock);
    }
    NO_UNROLL
    for (int part = 0; part < 2; part++) {
      Vector sums[K][V] = {};
      const Word* end = staged_ + (part ? words : rank_ / kPerWord) * K;
      do {
        UNROLLED (line, ceil_div(kAheadBytes, kLine))
          prefetch(ahead + line * kLine);
        ahead += kAheadBytes;
        NO_UNROLL
        for (const Word* stop = keys + kLanes; keys < stop; keys++, queries += kLanes) {
          Vector q[V];
          UNROLLED (v, V)
            q[v] = read<Vector>(queries + v * apart);
          UNROLLED (k, K) {
            const Vector word = splat(keys[k * kLanes]);
            UNROLLED (v, V)
              sums[k][v] = add_products(sums[k][v], q[v], word);
          }
        }
        keys += (K - 1) * kLanes;
      } while (keys < end);
      const float* key_scales = kIsInteger ? scales_of(key) + part * kKvBlock : nullptr;
      float* out = scores_[key] + first_vector * kLanes;
      UNROLLED (v, V) {
        const Floats scale = load(query_scales + v * apart + part * kLanes);
        UNROLLED (k, K) {
          const Floats own = to_floats(sums[k][v]) * (kIsInteger ? scale * key_scales[k] : scale);
          float* to = out + k * kLatentQueries + v * kLanes;
          store(to, part ? load(to) + own : own);
        }
      }
    }
  }

  // Turns a vector of queries' scores into weights. Integer ones include the values' scales, and row i of the scores
  // then has the pairs for keys 2i and 2i + 1.
  INLINE void soften(int first) {
    const int end = round_up(end_, kPerWord);
    const Ints ends = read<Ints>(ends_ + first);
    const auto seen = [&](int key) { return splat(key) < ends ? load(scores_[key] + first) : splat(-kInfinity); };
    Floats top = splat(-3e38f), sum = {}, total = {}, heaviest = {}, unit = splat(1.0f);
    for (int key = 0; key < end; key++)
      top = max(top, seen(key));
    for (int key = 0; key < end; key++) {
      Floats weight = exp(seen(key) - top);
      sum += weight;
      if constexpr (kIsInteger) {
        weight *= *scales_of(key);
        total += weight;
        heaviest = max(heaviest, weight);
      }
      store(scores_[key] + first, weight);
    }
    if constexpr (kIsInteger) {
      unit = max(total * (1 / kMostLatentWeight), max(heaviest * (1 / kLargestWeight), splat(1e-36f)));
      const Floats inverse = 1.0f / unit;
      const auto rounded = [&](int key) { return nearest(load(scores_[key] + first) * inverse); };
      for (int key = 0; key < end; key += 2)
        write(scores_[key / 2] + first, low_halves(rounded(key), rounded(key + 1)));
    }
    store(units_ + first, unit);
    for (int i = 0; i < min(kLanes, count_ - first); i++) {
      float* statistics = task_.partials + (first + i) * stride_ + rank_;
      statistics[kPartialMax] = top[i], statistics[kPartialSum] = sum[i];
    }
  }

  // These columns of the values stay in the first-level cache while all queries pass.
  template <int C> INLINE void sum_columns(int dimension) {
    for (int first = 0; first < count_; first += kQueryRows)
      with_count<kQueryRows>(count_ - first, [&](auto some) { sum_tile<decltype(some)::value, C>(dimension, first); });
  }

  template <int R, int C> __attribute__((noinline)) void sum_tile(int dimension, int first) {
    const int end = ends_[first + R - 1];
    const size_t step = kPerWord * width_;
    const float* weights = scores_[0] + first;
    Vector sums[R][C] = {};
    for (int key = 0; key < end; key += kKvBlock) {
      const T* values = row_of(key) + kPerWord * dimension;
      NO_UNROLL
      for (int left = min(kKvBlock, end - key); left > 0; left -= kPerWord) {
        Vector v[C];
        UNROLLED (c, C)
          v[c] = load_words(values + c * kPerWord * kLanes);
        UNROLLED (r, R) {
          const Vector weight = splat(read<Word>(weights + r));
          UNROLLED (c, C)
            sums[r][c] = add_products(sums[r][c], v[c], weight);
        }
        values += step, weights += kLatentQueries;
      }
    }
    float* out = task_.partials + first * stride_ + dimension;
    const int stride = stride_;
    UNROLLED (r, R) {
      const Floats unit = splat(units_[first + r]);
      UNROLLED (c, C)
        store(out + r * stride + c * kLanes, to_floats(sums[r][c]) * unit);
    }
  }

  const LatentTask& task_;
  const int count_, rank_, width_, stride_;
  int ends_[kLatentQueries], end_; // of the keys that each query sees, and that any does, from the segment's start
  const T* blocks_[kSegment / kKvBlock + 1];
  alignas(kLine) Word staged_[kStagedKeys * kMostLatent / kPerWord];
  alignas(kLine) float scores_[kSegment][kLatentQueries], units_[kLatentQueries];
};

void attend_latent(const LatentTask& task) {
  with_latent_type(task.layer.format, [&](auto kind) { LatentSegment<decltype(kind)>(task).run(); });
}

void finish_latent(const LatentLayer& layer, const float* total, float* out) {
  const Floats inverse = splat(1 / total[layer.rank + kPartialSum]);
  for (int d = 0; d < layer.rank; d += kLanes)
    store(out + d, load(total + d) * inverse);
  if (layer.format == TSLLM_INT8)
    spread(out, layer.rank, out); // which is its own inverse
}

constexpr LatentKernels kLatentKernels = {write_latent, pack_latent, attend_latent, finish_latent};

} // namespace
} // namespace tsllm
