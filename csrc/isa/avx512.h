// AVX-512, with VNNI if TSLLM_VNNI is defined, and beside AMX if TSLLM_AMX is too.
// isa/portable.h says what each name must do.
#pragma once

#ifdef TSLLM_SIMDE // to test this file on a processor without these instructions
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>
#include <simde/x86/f16c.h>
#undef _mm512_madd_epi16 // some versions declare this alias with four arguments
#define _mm512_madd_epi16 simde_mm512_madd_epi16
#else
#include <immintrin.h>
#endif

#define TSLLM_LANES 16
#include "isa/vector.h"

namespace tsllm {
namespace {

constexpr int kIntUnit = 4, kFloatTileRows = 12, kAttentionVectors = 4;
constexpr int float_tile_vectors(int) { return 2; }
constexpr int int8_tile_vectors(int) { return 2; }

INLINE Floats fma(Floats a, Floats b, Floats c) { return (Floats)_mm512_fmadd_ps((__m512)a, (__m512)b, (__m512)c); }

// As in vector.h, where the compiler would often compare and blend.
INLINE Floats max(Floats a, Floats b) { return (Floats)_mm512_max_ps((__m512)a, (__m512)b); }
INLINE Floats min(Floats a, Floats b) { return (Floats)_mm512_min_ps((__m512)a, (__m512)b); }

#ifdef TSLLM_SIMDE // which has these conversions at half the width only
INLINE Floats load(const Half* p) {
  const __m256 halves[] = {_mm256_cvtph_ps(read<__m128i>(p)), _mm256_cvtph_ps(read<__m128i>(p + 8))};
  return read<Floats>(halves);
}
INLINE void store(Half* p, Floats x) {
  for (int i = 0; i < kLanes; i += 8)
    write(p + i, _mm256_cvtps_ph(read<__m256>((const float*)&x + i), 0));
}
#else
INLINE Floats load(const Half* p) { return _mm512_cvtph_ps(read<__m256i>(p)); }
INLINE void store(Half* p, Floats x) { write(p, _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }
#endif

#ifdef TSLLM_AMX
constexpr char kName[] = TSLLM_AMX;
constexpr bool kUnsignedWeights = false; // the tiles take signed ones, and then need no offset
constexpr int kInt8TileRows = 16;
#elif defined(TSLLM_VNNI)
constexpr char kName[] = "avx512_vnni";
constexpr bool kUnsignedWeights = true;
constexpr int kInt8TileRows = 6;
#else
constexpr char kName[] = "avx512";
constexpr bool kUnsignedWeights = false;
constexpr int kInt8TileRows = 6;
#endif

#ifdef TSLLM_VNNI
constexpr bool kUnsignedDots = true, kShortDots = false;

using Weights = Ints;
INLINE Weights prepare(Ints bytes) { return kUnsignedWeights ? bytes : (Ints)((Words)bytes ^ 0x80808080u); }
INLINE Ints dot(Ints sum, Weights w, Ints x) { return (Ints)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)w, (__m512i)x); }
INLINE Ints dot_pairs(Ints sum, Ints a, Ints b) {
  return (Ints)_mm512_dpwssd_epi32((__m512i)sum, (__m512i)a, (__m512i)b);
}
#else
constexpr bool kUnsignedDots = false, kShortDots = true;

// As in avx2.h, the weight's sign moves over to the activation.
struct Weights {
  __m512i magnitude;
  __mmask64 negative;
};
INLINE Weights prepare(Ints bytes) { return {_mm512_abs_epi8((__m512i)bytes), _mm512_movepi8_mask((__m512i)bytes)}; }
INLINE Ints dot(Ints sum, Weights w, Ints x) {
  const __m512i with_sign = _mm512_mask_sub_epi8((__m512i)x, w.negative, _mm512_setzero_si512(), (__m512i)x);
  sum += (Ints)_mm512_madd_epi16(_mm512_maddubs_epi16(w.magnitude, with_sign), _mm512_set1_epi16(1));
#ifndef TSLLM_SIMDE
  asm("" : "+v"(sum)); // or the compiler regroups a block's additions and runs out of registers
#endif
  return sum;
}
INLINE Shorts dot_shorts(Shorts sum, Ints w, Ints x) {
  sum += (Shorts)_mm512_maddubs_epi16((__m512i)w, (__m512i)x);
#ifndef TSLLM_SIMDE
  asm("" : "+v"(sum));
#endif
  return sum;
}
INLINE Ints dot_pairs(Ints sum, Ints a, Ints b) {
  return (Ints)_mm512_add_epi32((__m512i)sum, _mm512_madd_epi16((__m512i)a, (__m512i)b));
}
#endif

INLINE Ints load_pairs(const int8_t* p) { return (Ints)_mm512_cvtepi8_epi16(read<__m256i>(p)); }

// Not every processor with VNNI has this, so dispatch.cpp may turn it off. A compiler never emits it unasked.
#ifdef TSLLM_AMX
constexpr bool kBf16Dots = true; // in the tiles
#elif defined(__AVX512BF16__)
constexpr bool kBf16Dots = true;
INLINE Floats dot_bf16(Floats sum, Ints a, Ints b) { return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b); }
#else
constexpr bool kBf16Dots = false;
#endif

INLINE Ints level_table(const int8_t* levels) { return (Ints)_mm512_broadcast_i32x4(read<__m128i>(levels)); }
INLINE Ints int4_levels(Ints table, Ints indices) {
  return (Ints)_mm512_shuffle_epi8((__m512i)table, (__m512i)indices);
}

INLINE void store(int8_t* p, const Ints (&x)[2]) {
  write(p, _mm512_cvtsepi32_epi8((__m512i)x[0]));
  write(p + kLanes, _mm512_cvtsepi32_epi8((__m512i)x[1]));
}

} // namespace
} // namespace tsllm
