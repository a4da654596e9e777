// NEON with the dot-product extension, and with i8mm if TSLLM_I8MM is defined.
// isa/portable.h says what each name must do.
#pragma once

#include <arm_neon.h>

#define TSLLM_LANES 4
#include "isa/vector.h"

namespace tsllm {
namespace {

constexpr bool kUnsignedDots = false, kUnsignedWeights = false, kBf16Dots = false, kShortDots = false;
constexpr int kFloatTileRows = 6, kAttentionVectors = 4;
constexpr int float_tile_vectors(int rows) { return rows <= 2 ? 8 : 4; }

#ifdef TSLLM_I8MM
constexpr char kName[] = "neon_i8mm";
constexpr int kIntUnit = 8, kInt8TileRows = 8;
constexpr int int8_tile_vectors(int rows) { return rows <= 4 ? 4 : 2; }

// Two rows by two outputs, over eight inputs. The sums are row 0's two, then row 1's.
INLINE Ints dot_square(Ints sums, Ints rows, Ints weights) {
  return vmmlaq_s32(sums, (int8x16_t)rows, (int8x16_t)weights);
}
// One row's sums for four outputs, out of two such squares.
INLINE Ints row_of_squares(Ints left, Ints right, int row) {
  return (Ints)(row ? vzip2q_s64((int64x2_t)left, (int64x2_t)right) : vzip1q_s64((int64x2_t)left, (int64x2_t)right));
}
#else
constexpr char kName[] = "neon_dotprod";
constexpr int kIntUnit = 4, kInt8TileRows = 3;
constexpr int int8_tile_vectors(int rows) { return rows == 1 ? 8 : 4; }
#endif

INLINE Floats fma(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
INLINE Floats load(const Half* p) { return vcvt_f32_f16(read<float16x4_t>(p)); }
INLINE void store(Half* p, Floats x) { write(p, vcvt_f16_f32(x)); }

using Weights = Ints;
INLINE Weights prepare(Ints bytes) { return bytes; }
INLINE Ints dot(Ints sum, Weights w, Ints x) { return vdotq_s32(sum, (int8x16_t)w, (int8x16_t)x); }
INLINE Ints dot_pairs(Ints sum, Ints a, Ints b) {
  const int16x8_t x = (int16x8_t)a, y = (int16x8_t)b;
  return vaddq_s32(sum, vpaddq_s32(vmull_s16(vget_low_s16(x), vget_low_s16(y)), vmull_high_s16(x, y)));
}
INLINE Ints load_pairs(const int8_t* p) { return (Ints)vmovl_s8(vld1_s8(p)); }
INLINE Ints level_table(const int8_t* levels) { return read<Ints>(levels); }
INLINE Ints int4_levels(Ints table, Ints indices) { return (Ints)vqtbl1q_s8((int8x16_t)table, (uint8x16_t)indices); }
INLINE void store(int8_t* p, const Ints (&x)[kBlock / kLanes]) {
  for (int i = 0; i < kBlock / kLanes; i += 2)
    vst1_s8(p + i * kLanes, vmovn_s16(vcombine_s16(vmovn_s32(x[i]), vmovn_s32(x[i + 1]))));
}

} // namespace
} // namespace tsllm
