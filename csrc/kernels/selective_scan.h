// Mamba-2's recurrence. Several tokens may share one pass over the state, but each number meets the same operations
// in the same order, so a result does not depend on how a sequence is cut into steps.
#pragma once

namespace tsllm {
namespace {

constexpr int kScanTokens = 4; // in one pass. A token takes three registers for each vector of channels.

// For the vector of channels that begins at `first`: each channel's number, of those that are given for each head.
INLINE Floats of_heads(const ScanTask& t, const float* values, int first) {
  Ints channels;
  UNROLLED (i, kLanes)
    channels[i] = first + i;
  Floats x = splat(*values);
  for (int start = t.in_first_head; start < t.channels; start += t.head_dim)
    x = channels >= start ? splat(*++values) : x;
  return x;
}

// T tokens from `token` on, and V vectors of channels from `first` on.
template <int T, int V> INLINE void scan_pass(const ScanTask& t, const float* from, int token, int first) {
  const auto some = [&](const float* row, int v) {
    const int at = first + v * kLanes;
    return at < t.channels ? load_some(row + at, t.channels - at) : Floats{};
  };
  Floats decay[T][V], input[T][V], out[T][V] = {};
  const float *b[T], *c[T];
  UNROLLED (i, T) {
    const size_t row = token + i;
    b[i] = t.b + row * t.x_stride;
    c[i] = t.c + row * t.x_stride;
    UNROLLED (v, V) {
      decay[i][v] = of_heads(t, t.decays + row * t.head_stride, first + v * kLanes);
      input[i][v] = of_heads(t, t.steps + row * t.head_stride, first + v * kLanes) * some(t.x + row * t.x_stride, v);
    }
    for (int at = first; at < first + V * kLanes; at += kLine / sizeof(float)) { // the next slice's
      prefetch(t.x + row * t.x_stride + at + kPanel);
      prefetch(t.gate + row * t.gate_stride + at + kPanel);
    }
  }

  const float* ahead = t.from + t.state_dim * kPanel; // the next slice, which the passes of the first tokens prefetch
  float* const to = t.to;
  const bool prefetches = token == 0;
  for (int n = 0, size = t.state_dim; n < size; n++) {
    const int at = n * kPanel + first;
    Floats state[V];
    UNROLLED (v, V) {
      if (prefetches && v * sizeof(Floats) % kLine == 0)
        prefetch(ahead + at + v * kLanes);
      state[v] = load(from + at + v * kLanes);
    }
    UNROLLED (i, T)
      UNROLLED (v, V) {
        state[v] = fma(state[v], decay[i][v], input[i][v] * b[i][n]);
        out[i][v] = fma(state[v], splat(c[i][n]), out[i][v]);
      }
    UNROLLED (v, V)
      store(to + at + v * kLanes, state[v]);
  }

  UNROLLED (i, T)
    UNROLLED (v, V) {
      const size_t row = token + i;
      float* gate = t.gate + row * t.gate_stride;
      const Floats g = some(gate, v), y = fma(some(t.x + row * t.x_stride, v), some(t.skip, v), out[i][v]);
      if (const int at = first + v * kLanes; at < t.channels)
        store_some(gate + at, t.channels - at, times_sigmoid(y * g, g));
    }
}

// state = decay * state + b (x) step * x; gate = (c . state + skip * x) * silu(gate)
void selective_scan(const ScanTask& task) {
  constexpr int kVectors = kLanes == 16 ? 2 : 1, kVectorsAlone = kLanes == 16 ? 2 : 4;
  const ScanTask t = task;
  int token = 0;
  for (; token + kScanTokens <= t.tokens; token += kScanTokens)
    for (int first = 0; first < kPanel; first += kVectors * kLanes)
      scan_pass<kScanTokens, kVectors>(t, token ? t.to : t.from, token, first);
  for (; token < t.tokens; token++)
    for (int first = 0; first < kPanel; first += kVectorsAlone * kLanes)
      scan_pass<1, kVectorsAlone>(t, token ? t.to : t.from, token, first);
}

} // namespace
} // namespace tsllm
