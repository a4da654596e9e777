// Blocks that remember a state of fixed size. Each call handles one token, so a result does not depend on
// how a sequence is cut into steps.
#pragma once

namespace tsllm {
namespace {

void filter(float* out, const float* const* inputs, const float* taps, const float* bias, int width, int size,
            bool silu) {
  for (int i = 0; i < size; i += kLanes) {
    Floats y = bias ? load(bias + i) : Floats{};
    for (int tap = 0; tap < width; tap++)
      y = fma(load(taps + size_t(tap) * size + i), load(inputs[tap] + i), y);
    store(out + i, silu ? times_sigmoid(y, y) : y);
  }
}

constexpr int kSliceVectors = kPanel / kLanes;
constexpr int kSliceWays = 8 / kSliceVectors; // sums that run side by side, so that no addition waits for the last

INLINE Floats add_ways(const Floats (&sums)[kSliceWays][kSliceVectors], int c) {
  Floats total = sums[0][c];
  UNROLLED (way, kSliceWays - 1)
    total += sums[way + 1][c];
  return total;
}

// state = decay * state + key (x) strength * (value - key . decay * state); out = query . state
void delta(const DeltaTask& task) {
  const DeltaTask t = task;
  const uint8_t* ahead = (const uint8_t*)(t.ahead ? t.ahead : t.key);
  const int step = t.ahead ? kLine : 0; // a row of the slice is two lines: one for each pass

  Floats recalled[kSliceWays][kSliceVectors] = {};
  for (int k = 0; k < t.key_dim; k += kSliceWays)
    UNROLLED (way, kSliceWays) {
      prefetch(ahead);
      ahead += step;
      UNROLLED (c, kSliceVectors)
        recalled[way][c] = fma(load(t.from + (k + way) * kPanel + c * kLanes), splat(t.key[k + way]), recalled[way][c]);
    }
  Floats change[kSliceVectors];
  UNROLLED (c, kSliceVectors)
    change[c] = (load(t.value + c * kLanes) - add_ways(recalled, c) * t.decay) * t.strength;

  Floats read_out[kSliceWays][kSliceVectors] = {};
  for (int k = 0; k < t.key_dim; k += kSliceWays)
    UNROLLED (way, kSliceWays) {
      prefetch(ahead);
      ahead += step;
      const Floats key = splat(t.key[k + way]), query = splat(t.query[k + way]);
      UNROLLED (c, kSliceVectors) {
        const int at = (k + way) * kPanel + c * kLanes;
        const Floats state = fma(key, change[c], load(t.from + at) * t.decay);
        store(t.to + at, state);
        read_out[way][c] = fma(state, query, read_out[way][c]);
      }
    }
  UNROLLED (c, kSliceVectors)
    store(t.out + c * kLanes, add_ways(read_out, c));
}

} // namespace
} // namespace tsllm
