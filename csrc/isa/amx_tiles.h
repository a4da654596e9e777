// AMX's tile instructions. tests/native/amx_model.h has the same names in software, and says what each does.
#pragma once

namespace tsllm {
namespace {

// They are written in assembly because GCC 12's intrinsics take only literal numbers of tiles, and do not tell the
// compiler which memory they read.
INLINE void configure_tiles(const void* shapes) { asm volatile("ldtilecfg (%0)" : : "r"(shapes) : "memory"); }
INLINE void release_tiles() { asm volatile("tilerelease"); }

template <int T> INLINE void zero_tile() { asm volatile("tilezero %%tmm%c0" : : "i"(T)); }
template <int T> INLINE void load_tile(const void* rows, long stride) {
  asm volatile("tileloadd (%0,%1,1), %%tmm%c2" : : "r"(rows), "r"(stride), "i"(T) : "memory");
}
template <int T> INLINE void store_tile(void* rows, long stride) {
  asm volatile("tilestored %%tmm%c2, (%0,%1,1)" : : "r"(rows), "r"(stride), "i"(T) : "memory");
}

#define TSLLM_TILE_DOT(name) asm volatile(name " %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(Sums), "i"(A), "i"(B))

template <int Sums, int A, int B, bool kSignedA = true, bool kSignedB = true> INLINE void dot_byte_tiles() {
  if constexpr (kSignedA && kSignedB)
    TSLLM_TILE_DOT("tdpbssd");
  else if constexpr (kSignedA)
    TSLLM_TILE_DOT("tdpbsud");
  else if constexpr (kSignedB)
    TSLLM_TILE_DOT("tdpbusd");
  else
    TSLLM_TILE_DOT("tdpbuud");
}
template <int Sums, int A, int B> INLINE void dot_bf16_tiles() { TSLLM_TILE_DOT("tdpbf16ps"); }

} // namespace
} // namespace tsllm
