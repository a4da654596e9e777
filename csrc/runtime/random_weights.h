// Makes random weights for the check at load, and keeps them alive.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstring>
#include <deque>

#include "runtime/random.h"
#include "weights/matrix.h"
#include "weights/packed_weights.h"

namespace tsllm {

class RandomWeights {
public:
  RandomWeights(Runtime runtime, int format) : runtime_(runtime), format_(format) {}

  tsllm_vector vector(size_t count, float middle, float reach) {
    std::vector<float>& values = vectors_.emplace_back(count);
    for (float& value : values)
      value = middle + reach * float(2 * random_.uniform() - 1);
    return {values.data(), int(count)};
  }

  tsllm_norm norm(int size) { return {vector(size, 1, 0.3f), 1e-5f}; }
  tsllm_filter filter(int channels) { return {vector(3 * channels, 0, 1), vector(channels, 0, 0.1f), 3}; }

  const tsllm_packed* matrix(int outputs, int inputs, int count = 1) {
    const int rows = count * outputs;
    const float* wide = vector(size_t(rows) * inputs, 0, 1.5f / std::sqrt(float(inputs))).data;
    const int blocks = ceil_div(inputs, kBlock), bits = bits_of(format_), pairs = bits && bits != 6 && blocks % 2 == 0;
    const int group = format_ == TSLLM_INT4_OFFSET ? blocks : 1 + pairs;
    std::vector<uint8_t> values(rows * row_bytes(format_, inputs));
    std::vector<Half> scales(rows * blocks * scale_count(format_));
    if (bits == 5 || bits == 6)
      make_codes(values, scales, 3 / std::sqrt(float(inputs)) / float(1 << bits));
    else if (is_quantized(format_))
      quantize_rows(runtime_, wide, TSLLM_F32, rows, inputs, is_4_bit(format_) ? TSLLM_INT4 : format_, 1 + pairs,
                    values.data(), scales.data());
    else if (format_ == TSLLM_F32 || format_ == TSLLM_INT16)
      std::memcpy(values.data(), wide, values.size());
    else
      for (size_t i = 0; i < values.size() / 2; i++)
        truncate(wide[i], format_, &values[2 * i]);
    // Every other four-bit matrix gets levels that are four times as large, since those take other kernels.
    int8_t levels[16];
    const int shift = is_4_bit(format_) && packed_.size() % 2 ? 2 : 0;
    for (int i = 0; i < 16; i++)
      levels[i] = int8_t(kInt4Levels[i] * (1 << shift));
    for (Half& scale : scales)
      scale.bits = uint16_t(scale.bits - (scale.bits & 0x7000 ? shift << 10 : 0));
    // With offsets, those scales serve as both, which is as good for a check.
    tsllm_packed& packed =
        packed_.emplace_back(runtime_, tsllm_packed_config{format_, count, outputs, inputs, group, levels});
    packed.set_rows(0, rows, values.data(), scales.empty() ? nullptr : scales.data());
    packed.set_bias(vector(rows, 0, 0.1f).data, rows);
    if (count == 1)
      packed.set_adapter(1, adapter(outputs, inputs));
    return &packed;
  }

  // A transposed matrix for each head, whose adapter has a `down` for each.
  const tsllm_packed* transposed_heads(int heads, int outputs, int inputs) {
    matrix(heads * outputs, inputs);
    packed_.back().set_adapter(1, adapter(outputs, heads * round_up(inputs, kBlock)));
    return &packed_.back();
  }

private:
  tsllm_adapter adapter(int outputs, int inputs) {
    constexpr int kRank = 5;
    const int format = is_quantized(format_) ? TSLLM_INT8 : std::min<int>(format_, TSLLM_BF16);
    const auto weights = [&](int size) { // narrowed in place; as int8, any bytes will do
      const tsllm_vector made = vector(size_t(kRank) * round_up(size, kBlock), 0, 0.1f);
      for (int i = 0; (format == TSLLM_F16 || format == TSLLM_BF16) && i < made.size; i++)
        truncate(made.data[i], format, (uint8_t*)made.data + 2 * i);
      return made.data;
    };
    const float scale = format == TSLLM_INT8 ? 3e-7f : 0.5f;
    return {weights(inputs), weights(outputs), vector(kRank, scale, scale / 2).data, format, kRank};
  }

  // For the formats that tsllm reads, and never rounds to.
  void make_codes(std::vector<uint8_t>& values, std::vector<Half>& scales, float step) {
    for (uint8_t& value : values)
      value = uint8_t(random_.bits());
    for (size_t i = 0; i < scales.size(); i++)
      truncate(step * (has_offsets(format_) && i % 2 ? -16 : float(0.75 + random_.uniform() / 2)), TSLLM_F16,
               &scales[i]);
  }

  static void truncate(float value, int format, void* to) {
    uint32_t bits;
    value *= format == TSLLM_F16 ? 0x1p-112f : 1; // to float16's exponent bias
    std::memcpy(&bits, &value, sizeof bits);
    const uint16_t half = format == TSLLM_F16 ? (bits >> 16 & 0x8000) | (bits >> 13 & 0x7fff) : bits >> 16;
    std::memcpy(to, &half, sizeof half);
  }

  Runtime runtime_;
  int format_;
  Random random_{1};
  std::deque<std::vector<float>> vectors_;
  std::deque<tsllm_packed> packed_;
};

} // namespace tsllm
