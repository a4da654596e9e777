// Walsh-Hadamard transforms. They spread a few large channels over their neighbours, so that rounding to int8 loses
// less, and they leave a dot product as it was if both of its sides take them.
#pragma once

namespace tsllm {
namespace {

constexpr int kBlockVectors = kBlock / kLanes;

template <int Distance = 1> INLINE Floats mix_lanes(Floats x) {
  if constexpr (Distance == kLanes) {
    return x;
  } else {
    Floats sign;
    UNROLLED (i, kLanes)
      sign[i] = i & Distance ? -1 : 1;
    return mix_lanes<2 * Distance>(fma(x, sign, exchange<Distance>(x)));
  }
}

// Not normalised. Pairs are combined from the nearest to the furthest, so vectors of any width give the same bits.
template <int N> INLINE void hadamard(Floats (&v)[N]) {
  UNROLLED (i, N)
    v[i] = mix_lanes(v[i]);
  _Pragma("GCC unroll 4") for (int distance = 1; distance < N; distance *= 2) {
    UNROLLED (i, N)
      if (!(i & distance)) {
        const Floats a = v[i], b = v[i + distance];
        v[i] = a + b, v[i + distance] = a - b;
      }
  }
}

// What a vector of a block is multiplied by: its signs, over the square root of 32.
INLINE Floats rotation_factors(int vector) {
  Floats factors;
  UNROLLED (i, kLanes)
    factors[i] = kRotationSigns >> (vector * kLanes + i) & 1 ? -0.17677669529663687f : 0.17677669529663687f;
  return factors;
}

INLINE void rotate_block(Floats (&v)[kBlockVectors]) {
  UNROLLED (i, kBlockVectors)
    v[i] *= rotation_factors(i);
  hadamard(v);
}

void rotate_blocks(float* x, int blocks, bool back) {
  for (int block = 0; block < blocks; block++, x += kBlock) {
    Floats v[kBlockVectors];
    UNROLLED (i, kBlockVectors)
      v[i] = load(x + i * kLanes);
    back ? hadamard(v) : rotate_block(v);
    UNROLLED (i, kBlockVectors)
      store(x + i * kLanes, back ? v[i] * rotation_factors(i) : v[i]);
  }
}

} // namespace
} // namespace tsllm
