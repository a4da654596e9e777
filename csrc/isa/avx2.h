// AVX2 with FMA and F16C, and with AVX-VNNI if TSLLM_VNNI is defined. isa/portable.h says what each name must do.
#pragma once

#include <immintrin.h>
#if defined(TSLLM_VNNI) && defined(TSLLM_SIMDE) // to test this file on a processor without these instructions
#include <simde/x86/avx512.h>
#define _mm256_dpbusd_avx_epi32 simde_mm256_dpbusd_epi32
#define _mm256_dpwssd_avx_epi32 simde_mm256_dpwssd_epi32
#endif

#define TSLLM_LANES 8
#include "isa/vector.h"

namespace tsllm {
namespace {

constexpr bool kBf16Dots = false;
constexpr int kIntUnit = 4;
constexpr int kFloatTileRows = 6, kInt8TileRows = 4, kAttentionVectors = 2;
constexpr int float_tile_vectors(int rows) { return rows <= 2 ? 4 : 2; }
constexpr int int8_tile_vectors(int rows) { return rows == 1 ? 4 : 2; }

INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
// As in vector.h, where the compiler would often compare and blend.
INLINE Floats max(Floats a, Floats b) { return _mm256_max_ps(a, b); }
INLINE Floats min(Floats a, Floats b) { return _mm256_min_ps(a, b); }
INLINE Floats load(const Half* p) { return _mm256_cvtph_ps(read<__m128i>(p)); }
INLINE void store(Half* p, Floats x) { write(p, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }

#ifdef TSLLM_VNNI
constexpr char kName[] = "avx_vnni";
constexpr bool kUnsignedDots = true, kUnsignedWeights = true, kShortDots = false;

using Weights = Ints;
INLINE Weights prepare(Ints bytes) { return bytes; }
INLINE Ints dot(Ints sum, Weights w, Ints x) {
  return (Ints)_mm256_dpbusd_avx_epi32((__m256i)sum, (__m256i)w, (__m256i)x);
}
INLINE Ints dot_pairs(Ints sum, Ints a, Ints b) {
  return (Ints)_mm256_dpwssd_avx_epi32((__m256i)sum, (__m256i)a, (__m256i)b);
}
#else
constexpr char kName[] = "avx2";
constexpr bool kUnsignedDots = false, kUnsignedWeights = false, kShortDots = true;

// maddubs multiplies unsigned by signed bytes, so the weight's sign moves over to the activation.
// Activations stay within 127, and so a pair of products fits its 16 bits.
struct Weights {
  __m256i magnitude, sign;
};
INLINE Weights prepare(Ints bytes) { return {_mm256_abs_epi8((__m256i)bytes), (__m256i)bytes}; }
INLINE Ints dot(Ints sum, Weights w, Ints x) {
  const __m256i pairs = _mm256_maddubs_epi16(w.magnitude, _mm256_sign_epi8((__m256i)x, w.sign));
  sum += (Ints)_mm256_madd_epi16(pairs, _mm256_set1_epi16(1));
  asm("" : "+x"(sum)); // or the compiler regroups a block's additions and runs out of registers
  return sum;
}

// Adds to each 16-bit lane the products of its two unsigned weights and its two activations. The sum must fit.
INLINE Shorts dot_shorts(Shorts sum, Ints w, Ints x) {
  sum += (Shorts)_mm256_maddubs_epi16((__m256i)w, (__m256i)x);
  asm("" : "+x"(sum));
  return sum;
}

INLINE Ints dot_pairs(Ints sum, Ints a, Ints b) {
  return (Ints)_mm256_add_epi32((__m256i)sum, _mm256_madd_epi16((__m256i)a, (__m256i)b));
}
#endif

INLINE Ints load_pairs(const int8_t* p) { return (Ints)_mm256_cvtepi8_epi16(read<__m128i>(p)); }

INLINE Ints level_table(const int8_t* levels) { return (Ints)_mm256_broadcastsi128_si256(read<__m128i>(levels)); }
INLINE Ints int4_levels(Ints table, Ints indices) {
  return (Ints)_mm256_shuffle_epi8((__m256i)table, (__m256i)indices);
}

INLINE void store(int8_t* p, const Ints (&x)[4]) {
  const __m256i low = _mm256_packs_epi32((__m256i)x[0], (__m256i)x[1]);
  const __m256i high = _mm256_packs_epi32((__m256i)x[2], (__m256i)x[3]);
  write(p, _mm256_permutevar8x32_epi32(_mm256_packs_epi16(low, high), _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7)));
}

} // namespace
} // namespace tsllm
