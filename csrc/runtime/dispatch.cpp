// Which kernels this processor can run.
#include <vector>

#include "kernels/kernels.h"

#if defined(__x86_64__)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <asm/hwcap.h>
#include <sys/auxv.h>
#endif

namespace tsllm {

extern const Kernels kernels_portable, kernels_avx2, kernels_avx_vnni, kernels_avx512, kernels_avx512_vnni, kernels_amx,
    kernels_neon, kernels_neon_i8mm;

#ifdef TSLLM_HAS_AMX
// Linux gives a process the tile registers only when it asks.
static bool may_use_amx() {
#ifdef __linux__
  constexpr unsigned kBf16TilesAndInt8 = 1 << 22 | 1 << 24 | 1 << 25;
  constexpr long kRequestPermission = 0x1023, kTileData = 18;
  unsigned a, b, c, d;
  return __get_cpuid_count(7, 0, &a, &b, &c, &d) && (d & kBf16TilesAndInt8) == kBf16TilesAndInt8 &&
         syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
  return false;
#endif
}
#endif

static std::vector<const Kernels*> detect() {
  std::vector<const Kernels*> found;
#if defined(__x86_64__)
  unsigned a, b, c, d;
  const bool f16c = __get_cpuid(1, &a, &b, &c, &d) && (c & bit_F16C);
  const bool avx2 = f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const unsigned later_features = __get_cpuid_count(7, 1, &a, &b, &c, &d) ? a : 0;
#ifdef TSLLM_SIMDE
  [[maybe_unused]] const bool avx512 = avx2, vnni = true, avx_vnni = true;
#else
  [[maybe_unused]] const bool avx_vnni = later_features >> 4 & 1;
  const bool avx512 = avx2 && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                      __builtin_cpu_supports("avx512vl");
  const bool vnni = __builtin_cpu_supports("avx512vnni");
#endif
  static Kernels with_vnni = kernels_avx512_vnni;
  with_vnni.bf16_dots &= later_features >> 5 & 1;
#ifdef TSLLM_HAS_AMX
  if (avx512 && vnni && may_use_amx())
    found.push_back(&kernels_amx);
#endif
  if (avx512 && vnni)
    found.push_back(&with_vnni);
  if (avx512)
    found.push_back(&kernels_avx512);
#ifdef TSLLM_HAS_AVX_VNNI
  if (avx2 && avx_vnni)
    found.push_back(&kernels_avx_vnni);
#endif
  if (avx2)
    found.push_back(&kernels_avx2);
#elif defined(__aarch64__) && defined(__linux__)
  const bool has_dots = getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#ifdef TSLLM_HAS_I8MM
  constexpr unsigned long kI8mm = 1 << 13; // which older headers do not name
  if (has_dots && (getauxval(AT_HWCAP2) & kI8mm))
    found.push_back(&kernels_neon_i8mm);
#endif
  if (has_dots)
    found.push_back(&kernels_neon);
#elif defined(__aarch64__) && defined(__APPLE__)
  found.push_back(&kernels_neon);
#endif
  found.push_back(&kernels_portable);
  return found;
}

const Kernels* supported_kernels(int index) {
  static const std::vector<const Kernels*> found = detect();
  return index >= 0 && size_t(index) < found.size() ? found[index] : nullptr;
}

// On Zen, weights that bypass that cache come a tenth faster, and the rest then stay in it from step to step. Eight
// cores share 32 MiB. On Intel's processors the same hint would bypass the second level too.
size_t cached_weight_bytes([[maybe_unused]] int threads) {
#if defined(__x86_64__)
  constexpr unsigned kZen3 = 0x19;
  unsigned a, b, c, d;
  static const bool is_zen = __builtin_cpu_is("amd") && __get_cpuid(1, &a, &b, &c, &d) && 15 + (a >> 20 & 255) >= kZen3;
  if (is_zen)
    return size_t(ceil_div(threads, 8)) << 25;
#endif
  return SIZE_MAX;
}

const Kernels& portable_kernels() { return kernels_portable; }

} // namespace tsllm
