// The work between matrix products: norms, gates, RoPE, and writing activations for the next product.
#pragma once

namespace tsllm {
namespace {

constexpr int kBlockVectors = kBlock / kLanes;

template <int TileRows, class Block> INLINE Block& block_at(const Activations& a, int row, int block) {
  return ((Block*)a.data)[(size_t(row / TileRows) * a.blocks + block) * TileRows + row % TileRows];
}

INLINE void write_block(const Activations& a, int row, int block, const Floats (&x)[kBlockVectors]) {
  if (kBf16Dots && a.kind == kBf16s) {
    Bf16Block& out = block_at<kFloatTileRows, Bf16Block>(a, row, block);
    UNROLLED (i, kBlockVectors) {
      const Words bits = (Words)x[i];
      store_narrow(out.values + i * kLanes, (Ints)((bits + 0x7fff + (bits >> 16 & 1)) >> 16));
    }
    return;
  }
  if (a.kind == kFloats) {
    FloatBlock& out = block_at<kFloatTileRows, FloatBlock>(a, row, block);
    UNROLLED (i, kBlockVectors)
      store(out.values + i * kLanes, x[i]);
    return;
  }
  Int8Block& out = block_at<kInt8TileRows, Int8Block>(a, row, block);
  Floats top = splat(1e-30f);
  UNROLLED (i, kBlockVectors)
    top = max(top, abs(x[i]));
  const float largest = max_lanes(top)[0], inverse = 127 / largest;
  Words sum = {};
  UNROLLED (i, kBlockVectors) {
    const Ints q = nearest(x[i] * inverse);
    store(out.values + i * kLanes, q);
    sum += (Words)q;
  }
  out.scale = largest * (1.0f / 127);
  const uint32_t total = sum_lanes(sum)[0];
  out.offset = int32_t(0 - 128 * total);
  out.sum = out.scale * float(int32_t(total));
}

INLINE float inverse_rms(const float* x, int size, float eps) {
  Floats squares = {};
  for (int i = 0; i < size; i += kLanes) {
    const Floats v = load_some(x + i, size - i);
    squares = fma(v, v, squares);
  }
  return 1 / __builtin_sqrtf(sum_lanes(squares)[0] / size + eps);
}

void write_row(const Activations& a, int row, const float* x, const float* norm, int size, float eps) {
  const float scale = norm ? inverse_rms(x, size, eps) : 1;
  for (int block = 0; block < a.blocks; block++) {
    Floats v[kBlockVectors];
    UNROLLED (i, kBlockVectors) {
      const int at = block * kBlock + i * kLanes;
      v[i] = at < size ? load_some(x + at, size - at) : Floats{};
      if (norm)
        v[i] = v[i] * scale * load(norm + at);
    }
    write_block(a, row, block, v);
  }
}

void write_gated(const Activations& a, int first_row, int rows, int block, const float* gate, const float* up,
                 const tsllm_activation& activation) {
  const tsllm_activation f = activation;
  for (int row = 0; row < rows; row++, gate += kBlock, up += kBlock) {
    Floats v[kBlockVectors];
    UNROLLED (i, kBlockVectors) {
      const Floats g = min(splat(f.limit), load(gate + i * kLanes));
      const Floats u = clamp(load(up + i * kLanes), f.limit) + f.up_offset;
      v[i] = times_sigmoid(g, g * fma(g * f.cubic, g, splat(f.linear))) * u;
    }
    write_block(a, first_row + row, block, v);
  }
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
