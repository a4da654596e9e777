// The work between matrix products: norms, gates, RoPE, and writing activations for the next product.
#pragma once

namespace tsllm {
namespace {

template <int TileRows, class Block> INLINE Block& block_at(const Activations& a, int row, int block) {
  return ((Block*)a.data)[(size_t(unsigned(row) / TileRows) * a.blocks + block) * TileRows + unsigned(row) % TileRows];
}

// Up to kLanes blocks are written together, so that a lane can find each one's scale.
using SomeBlocks = Floats[kLanes][kBlockVectors];
struct Place {
  int row, block;
};

template <class PlaceOf>
INLINE void write_int8_blocks(const Activations& a, const SomeBlocks& x, int count, PlaceOf place_of) {
  Floats tops[kLanes];
  UNROLLED (b, kLanes) {
    tops[b] = splat(1e-30f);
    if (b < count)
      UNROLLED (i, kBlockVectors)
        tops[b] = max(tops[b], abs(x[b][i]));
  }
  const bool in_pairs = input_group(a) == 2;
  Floats largest = fold_each(tops, [](Floats p, Floats q) { return max(p, q); });
  if (in_pairs)
    largest = max(largest, exchange<1>(largest));
  float inverses[kLanes], scales[kLanes], sums[kLanes];
  store(inverses, 127.0f / largest);
  Int8Block* out[kLanes] = {};
  Words totals[kLanes] = {};
  UNROLLED (b, kLanes)
    if (b < count) {
      out[b] = &block_at<kInt8TileRows, Int8Block>(a, place_of(b).row, place_of(b).block);
      UNROLLED (i, kBlockVectors) {
        const Ints q = nearest(x[b][i] * inverses[b]);
        store(out[b]->values + i * kLanes, q);
        totals[b] += (Words)q;
      }
    }
  const Words total = fold_each(totals, [](Words p, Words q) { return p + q; });
  const Words offsets = 0 - 128 * (in_pairs ? total + exchange<1>(total) : total);
  store(scales, largest * (1.0f / 127));
  store(sums, load(scales) * to_floats((Ints)total));
  UNROLLED (b, kLanes)
    if (b < count)
      out[b]->scale = scales[b], out[b]->offset = int32_t(offsets[b]), out[b]->sum = sums[b];
}

template <class PlaceOf> INLINE void write_blocks(const Activations a, SomeBlocks& x, int count, PlaceOf place_of) {
  if (a.kind == kRotatedInt8s)
    for (int b = 0; b < count; b++)
      rotate_block(x[b]);
  if (is_int8(a.kind))
    return write_int8_blocks(a, x, count, place_of);
  for (int b = 0; b < count; b++) {
    const auto [row, block] = place_of(b);
    UNROLLED (i, kBlockVectors)
      if (const Words bits = (Words)x[b][i]; kBf16Dots && a.kind == kBf16s)
        store_narrow(block_at<kFloatTileRows, Bf16Block>(a, row, block).values + i * kLanes,
                     (Ints)((bits + 0x7fff + (bits >> 16 & 1)) >> 16));
      else
        store(block_at<kFloatTileRows, FloatBlock>(a, row, block).values + i * kLanes, x[b][i]);
  }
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
  for (int first = 0; first < a.blocks; first += kLanes) {
    const int count = min(kLanes, a.blocks - first);
    SomeBlocks v;
    for (int b = 0; b < count; b++)
      UNROLLED (i, kBlockVectors) {
        const int at = (first + b) * kBlock + i * kLanes;
        const Floats value = at < size ? load_some(x + at, size - at) : Floats{};
        v[b][i] = norm ? value * scale * load(norm + at) : value;
      }
    write_blocks(a, v, count, [=](int b) { return Place{row, first + b}; });
  }
}

void read_row(const Activations& tiled, int row, float* out) {
  const Activations a = tiled;
  const auto each_vector = [&](auto read_vector) {
    for (int block = 0; block < a.blocks; block++)
      UNROLLED (i, kBlockVectors)
        store(out + block * kBlock + i * kLanes, read_vector(block, i * kLanes));
  };
  if (is_int8(a.kind))
    each_vector([&](int block, int at) {
      const Int8Block& from = block_at<kInt8TileRows, Int8Block>(a, row, block);
      return load(from.values + at) * from.scale;
    });
  else if (a.kind == kBf16s)
    each_vector([&](int block, int at) {
      return load((const Bf16*)block_at<kFloatTileRows, Bf16Block>(a, row, block).values + at);
    });
  else
    each_vector(
        [&](int block, int at) { return load(block_at<kFloatTileRows, FloatBlock>(a, row, block).values + at); });
  if (a.kind == kRotatedInt8s)
    rotate_blocks(out, a.blocks, true);
}

// `activated` gives the vector at an offset into rows of one group of blocks.
template <class F> INLINE void write_activated(const Activations& a, int first_row, int rows, int block, F activated) {
  const int in_pairs = input_group(a) - 1, blocks = rows << in_pairs;
  for (int first = 0; first < blocks; first += kLanes) {
    const int count = min(kLanes, blocks - first);
    SomeBlocks v;
    for (int b = 0; b < count; b++)
      UNROLLED (i, kBlockVectors)
        v[b][i] = activated((first + b) * kBlock + i * kLanes);
    write_blocks(a, v, count,
                 [=](int b) { return Place{first_row + ((first + b) >> in_pairs), block + (b & in_pairs)}; });
  }
}

void write_gated(const Activations& a, int first_row, int rows, int block, const float* gate, const float* up,
                 const tsllm_activation& activation) {
  const tsllm_activation f = activation;
  const auto times_up = [=](Floats y, int at) { return up ? y * (clamp(load(up + at), f.limit) + f.up_offset) : y; };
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
