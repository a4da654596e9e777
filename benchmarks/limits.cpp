// The multiply-adds a second that this processor's arithmetic allows, in each format of the kernels.
//
//   g++ -O2 -march=native -pthread benchmarks/limits.cpp -o limits && ./limits
#include <immintrin.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <thread>
#include <vector>

// Runs `step` on enough independent sums to hide its latency, on every core. Prints the best of several passes.
template <class V, class F> static void measure(const char* name, int multiply_adds, F step) {
  constexpr int kSums = 12, kRounds = 4'000'000;
  const int cores = int(std::thread::hardware_concurrency());
  double best = 0;
  for (int pass = 0; pass < 9; pass++) {
    const auto start = std::chrono::steady_clock::now();
    std::vector<std::thread> threads;
    for (int core = 0; core < cores; core++)
      threads.emplace_back([&] {
        V sums[kSums] = {}, x = {};
        for (int round = 0; round < kRounds; round++)
#pragma GCC unroll 12
          for (V& sum : sums) {
            asm volatile("" : "+v"(x), "+v"(sum));
            sum = step(sum, x);
          }
      });
    for (std::thread& thread : threads)
      thread.join();
    const std::chrono::duration<double> seconds = std::chrono::steady_clock::now() - start;
    best = std::max(best, 1e-9 * cores * kSums * kRounds * multiply_adds / seconds.count());
  }
  std::printf("%s: %.0f G\n", name, best);
}

int main() {
#ifdef __AVX512VNNI__
  measure<__m512i>("int8", 64, [](__m512i sum, __m512i x) { return _mm512_dpbusd_epi32(sum, x, x); });
#endif
#ifdef __AVX512BF16__
  measure<__m512>("bfloat16", 32, [](__m512 sum, __m512 x) { return _mm512_dpbf16_ps(sum, (__m512bh)x, (__m512bh)x); });
#endif
#ifdef __AVX512F__
  measure<__m512>("float32", 16, [](__m512 sum, __m512 x) { return _mm512_fmadd_ps(x, x, sum); });
#endif
  measure<__m256i>("int8 in AVX2", 32, [](__m256i sum, __m256i x) {
    const __m256i pairs = _mm256_maddubs_epi16(x, _mm256_sign_epi8(x, x));
    return _mm256_add_epi32(sum, _mm256_madd_epi16(pairs, _mm256_set1_epi16(1)));
  });
  measure<__m256i>("four bits in AVX2", 32,
                   [](__m256i sum, __m256i x) { return _mm256_add_epi16(sum, _mm256_maddubs_epi16(x, x)); });
}
