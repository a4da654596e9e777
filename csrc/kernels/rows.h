// The work between matrix products: norms, gates and RoPE.
#pragma once

namespace tsllm {
namespace {

INLINE float inverse_rms(const float* x, int size, float eps) {
  Floats squares[4] = {}; // so that no sum waits for the one before
  int i = 0;
  for (; i + 4 * kLanes <= size; i += 4 * kLanes)
    UNROLLED (j, 4)
      squares[j] = fma(load(x + i + j * kLanes), load(x + i + j * kLanes), squares[j]);
  for (; i < size; i += kLanes) {
    const Floats v = load_some(x + i, size - i);
    squares[0] = fma(v, v, squares[0]);
  }
  return 1 / __builtin_sqrtf(sum_lanes((squares[0] + squares[1]) + (squares[2] + squares[3]))[0] / size + eps);
}

void write_row(const Activations& a, int row, const float* x, const float* norm, int size, float eps) {
  const float scale = norm ? inverse_rms(x, size, eps) : 1;
  const int group = input_group(a), groups = a.blocks / group, width = group * kBlock;
  for (int first = 0; first < groups; first += kLanes) {
    const int count = min(kLanes, groups - first), begin = first * width, end = begin + count * width;
    SomeGroups v;
    const auto put = [&](int at, Floats value) {
      store(v + at - begin, norm ? value * scale * load(norm + at) : value);
    };
    int at = begin;
    for (; at + kBlock <= min(end, size); at += kBlock)
      UNROLLED (i, kBlockVectors)
        put(at + i * kLanes, load(x + at + i * kLanes));
    for (; at < end; at += kLanes)
      put(at, at < size ? load_some(x + at, size - at) : Floats{});
    write_groups(a, v, count, {row, first, false});
  }
}

// `activated` gives the vector at an offset into rows of one group of blocks.
template <class F> INLINE void write_activated(const Activations& a, int first_row, int rows, int block, F activated) {
  const int group = input_group(a), width = group * kBlock;
  for (int first = 0; first < rows; first += kLanes) {
    const int count = min(kLanes, rows - first);
    SomeGroups v;
    for (int at = 0; at < count * width; at += kBlock)
      UNROLLED (i, kBlockVectors)
        store(v + at + i * kLanes, activated(first * width + at + i * kLanes));
    write_groups(a, v, count, {first_row + first, block / group, true});
  }
}

void write_gated(const Activations& a, int first_row, int rows, int block, const float* gate, const float* up,
                 const tsllm_activation& activation) {
  const tsllm_activation f = activation;
  const auto times_up = [=](Floats y, int at) { return up ? y * (clamp(load(up + at), f.limit) + f.up_offset) : y; };
  if (f.squared_relu)
    return write_activated(a, first_row, rows, block, [=](int at) {
      const Floats g = min(splat(f.limit), max(Floats{}, load(gate + at)));
      return times_up(g * g, at);
    });
  if (f.exact_gelu)
    return write_activated(a, first_row, rows, block,
                           [=](int at) { return times_up(exact_gelu(load(gate + at)), at); });
  write_activated(a, first_row, rows, block, [=](int at) {
    const Floats g = min(splat(f.limit), load(gate + at));
    return times_up(times_sigmoid(g, g * fma(g * f.cubic, g, splat(f.linear))), at);
  });
}

void layer_norm(float* x, const float* weight, const float* bias, int size, float eps) {
  Floats sum = {}, squares = {};
  for (int i = 0; i < size; i += kLanes)
    sum += load_some(x + i, size - i);
  const float mean = sum_lanes(sum)[0] / size;
  for (int i = 0; i < size; i += kLanes) {
    const Floats centred = load_some(x + i, size - i, mean) - mean;
    squares = fma(centred, centred, squares);
  }
  const float scale = 1 / __builtin_sqrtf(sum_lanes(squares)[0] / size + eps);
  for (int i = 0; i < size; i += kLanes)
    store_some(x + i, size - i, fma((load_some(x + i, size - i) - mean) * scale, load(weight + i), load(bias + i)));
}

void normalize(float* out, const float* x, const float* norm, int size, float eps, float scale, bool accumulate) {
  if (norm)
    scale *= inverse_rms(x, size, eps);
  for (int i = 0; i < size; i += kLanes) {
    const int n = size - i;
    Floats y = load_some(x + i, n) * scale;
    if (norm)
      y *= load_some(norm + i, n);
    store_some(out + i, n, accumulate ? y + load_some(out + i, n) : y);
  }
}

void rotate(float* head, int pairs, int distance, const float* cos_sin) {
  for (int i = 0; i < pairs; i += kLanes) {
    const int n = pairs - i;
    const Floats a = load_some(head + i, n), b = load_some(head + distance + i, n);
    const Floats cos = load_some(cos_sin + i, n), sin = load_some(cos_sin + pairs + i, n);
    store_some(head + i, n, a * cos - b * sin);
    store_some(head + distance + i, n, b * cos + a * sin);
  }
}

void apply_gate(float* x, const float* gate, int size, Gating f) {
  for (int i = 0; i < size; i += kLanes) {
    const int n = size - i;
    const Floats g = load_some(gate + i, n);
    Floats y = load_some(x + i, n);
    if (f != Gating::kSigmoid)
      y *= g;
    store_some(x + i, n, f == Gating::kPlain ? y : times_sigmoid(y, g));
  }
}

} // namespace
} // namespace tsllm
