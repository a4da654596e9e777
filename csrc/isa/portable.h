// Any processor, and the reference that the other instruction sets are checked against.
#pragma once

#define TSLLM_LANES 4
#include "isa/vector.h"

namespace tsllm {
namespace {

constexpr char kName[] = "portable";
constexpr bool kUnsignedDots = false;    // whether dot() takes weights plus 128
constexpr bool kUnsignedWeights = false; // whether they are stored so; if not, prepare() adds it
constexpr bool kBf16Dots = false;        // whether there is a dot_bf16(), which is dot_pairs() for bfloat16
constexpr bool kShortDots = false;       // whether there is a dot_shorts(): see isa/avx2.h
constexpr int kIntUnit = 4;              // bytes of one output that a dot product takes

// Register tiles. A tile is some rows by some vectors, and has to fit the register file.
constexpr int kFloatTileRows = 4, kInt8TileRows = 2, kAttentionVectors = 2;
constexpr int float_tile_vectors(int /*rows*/) { return 2; }
constexpr int int8_tile_vectors(int /*rows*/) { return 2; }

INLINE Floats fma(Floats a, Floats b, Floats c) { return a * b + c; }

INLINE Floats load(const Half* p) {
  const Words half = {p[0].bits, p[1].bits, p[2].bits, p[3].bits};
  const Words magnitude = (half & 0x7fff) << 13;
  const Words finite = (Words)((Floats)magnitude * 0x1p112f); // rebiases the exponent, subnormals too
  return (Floats)((magnitude >= (0x7c00u << 13) ? magnitude | 0x7f800000u : finite) | (half & 0x8000) << 16);
}

// Rounds to nearest even. `x` is within float16's range.
INLINE void store(Half* p, Floats x) {
  const Words magnitude = (Words)x & 0x7fffffffu;
  const Words normal = (magnitude - (112u << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
  const Words subnormal = (Words)((Floats)magnitude + 0.5f) - 0x3f000000u;
  const Words half = (magnitude < (113u << 23) ? subnormal : normal) | ((Words)x >> 16 & 0x8000);
  for (int i = 0; i < kLanes; i++)
    p[i].bits = uint16_t(half[i]);
}

// dot() adds to each lane the products of its four weight bytes and its four activation bytes.
// prepare() does whatever part of that depends on the weights alone.
typedef uint16_t UnsignedShorts __attribute__((vector_size(sizeof(Ints))));
struct Weights {
  Shorts even, odd;
};
INLINE Weights prepare(Ints bytes) { return {(Shorts)((UnsignedShorts)bytes << 8) >> 8, (Shorts)bytes >> 8}; }
INLINE Ints dot(Ints sum, Weights w, Ints x) {
  const Weights a = prepare(x);
  const Ints pairs = (Ints)(w.even * a.even + w.odd * a.odd);
  return sum + ((Ints)((Words)pairs << 16) >> 16) + (pairs >> 16);
}

// Adds to each lane the products of its two 16-bit integers in `a` and in `b`.
INLINE Ints dot_pairs(Ints sum, Ints a, Ints b) {
  const auto low = [](Ints x) { return (Ints)((Words)x << 16) >> 16; };
  return (Ints)((Words)sum + (Words)(low(a) * low(b)) + (Words)((a >> 16) * (b >> 16)));
}
INLINE Ints load_pairs(const int8_t* p) {
  typedef int8_t Narrow __attribute__((vector_size(sizeof(Ints) / 2)));
  return (Ints) __builtin_convertvector(read<Narrow>(p), Shorts);
}

// Replaces each byte, an index, with its level.
INLINE Ints level_table(const int8_t* levels) { return read<Ints>(levels); }
INLINE Ints int4_levels(Ints table, Ints indices) {
  int8_t levels[16];
  write(levels, table);
  int8_t bytes[sizeof(Ints)];
  write(bytes, indices);
  for (int8_t& byte : bytes)
    byte = levels[byte];
  return read<Ints>(bytes);
}

// Narrows a block's integers to bytes.
INLINE void store(int8_t* p, const Ints (&x)[kBlock / kLanes]) {
  for (int i = 0; i < kBlock; i++)
    p[i] = int8_t(x[i / kLanes][i % kLanes]);
}

} // namespace
} // namespace tsllm
