// The work between matrix products: norms, SwiGLU, RoPE, and writing activations for the next product.
#pragma once

namespace tsllm {
namespace {

constexpr int kBlockVectors = kBlock / kLanes;

template <int TileRows, class Block> INLINE Block& block_at(const Activations& a, int row, int block) {
  return ((Block*)a.data)[(size_t(row / TileRows) * a.blocks + block) * TileRows + row % TileRows];
}

INLINE void write_block(const Activations& a, int row, int block, const Floats (&x)[kBlockVectors]) {
  if (!a.quantized) {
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
  if (kUnsignedWeights)
    out.offset = int32_t(0 - 128 * sum_lanes(sum)[0]);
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
      v[i] = norm ? load(x + at) * scale * load(norm + at) : load(x + at);
    }
    write_block(a, row, block, v);
  }
}

void write_swiglu(const Activations& a, int first_row, int rows, int block, const float* gate_up) {
  for (int row = 0; row < rows; row++, gate_up += 2 * kBlock) {
    Floats v[kBlockVectors];
    UNROLLED (i, kBlockVectors) {
      const Floats gate = load(gate_up + i * kLanes);
      v[i] = gate / (1.0f + exp(-gate)) * load(gate_up + kBlock + i * kLanes);
    }
    write_block(a, first_row + row, block, v);
  }
}

// Normalises one head if `norm` is given, rotates its two halves, and scales it.
void rotate(float* head, int head_dim, const float* norm, float eps, const float* cos_sin, float scale) {
  const int half = head_dim / 2;
  if (norm)
    scale *= inverse_rms(head, head_dim, eps);
  for (int i = 0; i < half; i += kLanes) {
    const int n = half - i;
    Floats a = load_some(head + i, n) * scale, b = load_some(head + half + i, n) * scale;
    if (norm) {
      a *= load_some(norm + i, n);
      b *= load_some(norm + half + i, n);
    }
    const Floats cos = load_some(cos_sin + i, n), sin = load_some(cos_sin + half + i, n);
    store_some(head + i, n, a * cos - b * sin);
    store_some(head + half + i, n, b * cos + a * sin);
  }
}

} // namespace
} // namespace tsllm
