// Passes over a vocabulary, for the sampler.
#pragma once

namespace tsllm {
namespace {

// Folds the quarters of x side by side, so that no step waits for the last, nor memory for one stream.
template <class F> INLINE void fold(const float* x, int n, float neutral, Floats (&folded)[4], F f) {
  UNROLLED (j, 4)
    folded[j] = splat(neutral);
  const int quarter = n / (4 * kLanes) * kLanes;
  for (int i = 0; i < quarter; i += kLanes) {
    UNROLLED (j, 4)
      folded[j] = f(folded[j], load(x + j * quarter + i));
  }
  for (int i = 4 * quarter; i < n; i += kLanes)
    folded[0] = f(folded[0], load_some(x + i, n - i, neutral));
}

// Ignores NaN.
float largest(const float* x, int n) {
  Floats top[4];
  fold(x, n, -kInfinity, top, [](Floats so_far, Floats v) { return max(v, so_far); });
  return max_lanes(max(max(top[0], top[1]), max(top[2], top[3])))[0];
}

float sum_above(const float* x, int n, float floor) {
  Floats sum[4];
  fold(x, n, 0, sum, [floor](Floats so_far, Floats v) { return so_far + (v > floor ? v : Floats{}); });
  return sum_lanes(sum[0] + sum[1] + sum[2] + sum[3])[0];
}

// e^((x - shift) * scale), and zero for NaN.
void exponentiate(const float* x, int n, float shift, float scale, float* out) {
  for (int i = 0; i < n; i += kLanes)
    store_some(out + i, n - i, exp(max((load_some(x + i, n - i) - shift) * scale, splat(-100.0f))));
}

} // namespace
} // namespace tsllm
