// One register of TSLLM_LANES lanes, and what the compiler can do with it on any processor.
// Kernels live in unnamed namespaces and use no library templates, so that the linker cannot
// substitute one instruction set's copy of a function for another's.
#pragma once

#include "weights/layout.h"

#define INLINE inline __attribute__((always_inline))
// A loop from 0 to n that is always unrolled, so that arrays indexed by it stay in registers.
#define UNROLLED(i, n) _Pragma("GCC unroll 32") for (int i = 0; i < Count<(n)>::value; i++)
#define NO_UNROLL _Pragma("GCC unroll 1")

namespace tsllm {
namespace {

template <int N> struct Count {
  static constexpr int value = N;
};

constexpr int kLanes = TSLLM_LANES;
constexpr float kInfinity = __builtin_inff();

typedef float Floats __attribute__((vector_size(4 * kLanes)));
typedef int32_t Ints __attribute__((vector_size(4 * kLanes)));
typedef uint32_t Words __attribute__((vector_size(4 * kLanes)));
typedef int16_t Shorts __attribute__((vector_size(4 * kLanes)));
typedef int8_t Bytes __attribute__((vector_size(4 * kLanes)));

template <class T> INLINE T read(const void* p) {
  T value;
  __builtin_memcpy(&value, p, sizeof value);
  return value;
}
template <class T> INLINE void write(void* p, T value) { __builtin_memcpy(p, &value, sizeof value); }

// Into the second-level cache, which can wait for many more lines at once than the first.
INLINE void prefetch(const void* p) { __builtin_prefetch(p, 0, 2); }

INLINE Floats load(const float* p) { return read<Floats>(p); }
INLINE void store(float* p, Floats x) { write(p, x); }
INLINE Ints load_pairs(const int16_t* p) { return read<Ints>(p); }
INLINE Floats splat(float x) { return x - Floats{}; }
INLINE Ints splat(int32_t x) { return x - Ints{}; }
INLINE Floats to_floats(Ints x) { return __builtin_convertvector(x, Floats); }

// Keeps each lane's low bytes.
template <class T> INLINE void store_narrow(T* p, Ints x) {
  typedef T Narrow __attribute__((vector_size(kLanes * sizeof(T))));
  write(p, __builtin_convertvector(x, Narrow));
}

// The first n lanes only, for the end of an array. Any n from kLanes up means all.
INLINE Floats load_some(const float* p, int n, float rest = 0) {
  if (n >= kLanes)
    return load(p);
  Floats x = splat(rest);
  __builtin_memcpy(&x, p, n * sizeof(float));
  return x;
}
INLINE void store_some(float* p, int n, Floats x) {
  if (n >= kLanes)
    store(p, x);
  else
    __builtin_memcpy(p, &x, n * sizeof(float));
}

template <class T> INLINE T max(T a, T b) { return a > b ? a : b; }
template <class T> INLINE T min(T a, T b) { return a < b ? a : b; }
INLINE Floats abs(Floats x) { return (Floats)((Ints)x & 0x7fffffff); }

// Adding this leaves a small number's nearest integer in the low bits.
constexpr float kRounder = 0x1.8p23f;
INLINE Ints nearest(Floats x) { return (Ints)((Words)(x + kRounder) - (Words)splat(kRounder)); }

// Lane i becomes lane i ^ Distance.
template <int Distance, class V> INLINE V exchange(V x) {
  V out = x;
  UNROLLED (i, kLanes)
    out[i] = x[i ^ Distance];
  return out;
}

// These leave their result in every lane.
template <int Distance = kLanes / 2, class V> INLINE V sum_lanes(V x) {
  if constexpr (Distance == 0)
    return x;
  else
    return sum_lanes<Distance / 2>(x + exchange<Distance>(x));
}
template <int Distance = kLanes / 2> INLINE Floats max_lanes(Floats x) {
  if constexpr (Distance == 0)
    return x;
  else
    return max_lanes<Distance / 2>(max(x, exchange<Distance>(x)));
}

// Lane i of the result is all the lanes of v[i], combined. That takes a third of the steps of doing each by itself.
template <int Distance = kLanes / 2, class V, class F> INLINE V fold_each(V (&v)[kLanes], F combine) {
  if constexpr (Distance == 0) {
    return v[0];
  } else {
    Ints is_upper;
    UNROLLED (i, kLanes)
      is_upper[i] = i & Distance ? -1 : 0;
    UNROLLED (i, Distance) {
      const V a = v[i], b = v[i + Distance];
      v[i] = combine(is_upper ? b : a, exchange<Distance>(is_upper ? a : b));
    }
    return fold_each<Distance / 2>(v, combine);
  }
}

// Calls f(Count<n>{}) for a run-time n between 1 and Most.
template <int Most, class F> INLINE void with_count(int n, F f) {
  if constexpr (Most > 1)
    if (n < Most)
      return with_count<Most - 1>(n, f);
  f(Count<Most>{});
}

} // namespace
} // namespace tsllm
