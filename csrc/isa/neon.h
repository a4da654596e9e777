// NEON with the dot-product extension. isa/portable.h says what each name must do.
#pragma once

#include <arm_neon.h>

#define TSLLM_LANES 4
#include "isa/vector.h"

namespace tsllm {
namespace {

constexpr char kName[] = "neon_dotprod";
constexpr bool kUnsignedWeights = false, kBf16Dots = false;
constexpr int kFloatTileRows = 6, kInt8TileRows = 3, kAttentionVectors = 4;
constexpr int float_tile_vectors(int rows) { return rows <= 2 ? 8 : 4; }
constexpr int int8_tile_vectors(int rows) { return rows == 1 ? 8 : 4; }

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
INLINE void store(int8_t* p, Ints x) {
  const int16x4_t words = vmovn_s32(x);
  write(p, vget_lane_s32(vreinterpret_s32_s8(vmovn_s16(vcombine_s16(words, words))), 0));
}

} // namespace
} // namespace tsllm
