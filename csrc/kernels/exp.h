#pragma once

namespace tsllm {
namespace {

INLINE Floats clamp(Floats x, float limit) { return min(splat(limit), max(splat(-limit), x)); }

// e^x within a few units in the last place. Below -60 it is exactly zero, which masks a key
// completely and keeps slow subnormal numbers out of the products that follow.
INLINE Floats exp(Floats x) {
  const Floats bounded = min(splat(87.0f), x);
  const Floats shifted = fma(bounded, splat(1.44269504f), splat(kRounder));
  const Floats n = shifted - kRounder;
  const Floats r = fma(n, splat(2.12194440e-4f), fma(n, splat(-0.693359375f), bounded)); // x - n ln 2
  Floats p = splat(1.0f / 720);
  p = fma(p, r, splat(1.0f / 120));
  p = fma(p, r, splat(1.0f / 24));
  p = fma(p, r, splat(1.0f / 6));
  p = fma(p, r, splat(0.5f));
  p = fma(p, r, splat(1.0f));
  p = fma(p, r, splat(1.0f));
  return x < -60.0f ? Floats{} : (Floats)((Words)p + ((Words)shifted << 23));
}

// x * sigmoid(steep)
INLINE Floats times_sigmoid(Floats x, Floats steep) { return x / (1.0f + exp(-steep)); }

// x * Phi(x), by formula 7.1.26 of Abramowitz and Stegun, which is within 1e-7 of Phi.
INLINE Floats exact_gelu(Floats x) {
  const Floats t = 1.0f / fma(abs(x), splat(0.2316419f), splat(1.0f));
  Floats p = splat(0.5307027145f);
  p = fma(p, t, splat(-0.7265760135f));
  p = fma(p, t, splat(0.7107068705f));
  p = fma(p, t, splat(-0.142248368f));
  p = fma(p, t, splat(0.127414796f));
  const Floats tail = p * t * exp(x * x * -0.5f);
  return fma(-abs(x), tail, max(x, Floats{}));
}

void soft_cap(float* x, int size, float cap) {
  for (int i = 0; i < size; i += kLanes) {
    const Floats e = exp(load(x + i) * (2 / cap));
    store(x + i, (e - 1.0f) / (e + 1.0f) * cap);
  }
}

} // namespace
} // namespace tsllm
