// Quantized products against sums in double precision, for each kind of weights and each method that they can get.
#pragma once

#include <cmath>
#include <vector>

#include "model/single_ops.h"
#include "runtime/random.h"
#include "weights/matrix.h"

namespace tsllm {

// Weights and inputs are integers with scales, so nothing is rounded before the product.
inline void check_product(Runtime runtime, int format, const int8_t* levels, int blocks, int group, bool is_extreme) {
  constexpr int kOutputs = 40, kPadded = 64, kRows = 35;
  const int inputs = blocks * kBlock;
  Random random(8);
  std::vector<uint8_t> values(kOutputs * row_bytes(format, inputs));
  for (size_t i = 0; i < values.size(); i++) // the first three outputs have the extreme levels
    values[i] =
        uint8_t(i < 3 * values.size() / kOutputs ? "\xff\x00\x80"[i * kOutputs / values.size()] : random.bits());
  std::vector<Half> scales(kOutputs * blocks / group * scale_count(format));
  for (Half& scale : scales)
    scale.bits = uint16_t(0x2000 | (random.bits() & 0x87ff));
  PackedWeights packed(runtime, {format, 1, kOutputs, inputs, group, levels});
  packed.set_rows(0, kOutputs, values.data(), scales.data());
  require(bool(packed.matrix().zero_point) ==
              (bits_of(format) == 5 || (is_4_bit(format) && (!levels || levels[0] > -128))),
          "small levels, and no others, must get the kernels for them");

  std::vector<float> x(kRows * inputs), weights(inputs), out(kRows * kPadded), some(out.size());
  for (size_t i = 0; i < x.size(); i++) {
    const bool is_largest = i % kBlock == 0 || (is_extreme && i / kBlock % 3 == 0);
    x[i] = float(is_largest ? (i / inputs % 2 ? 127 : -127) : int(random.bits() % 101) - 50) / (1 << i / kBlock % 5);
  }
  multiply_groups(packed, 0, 1, nullptr, kRows, x.data(), out.data());
  for (int output = 0; output < kOutputs; output++) {
    read_output(runtime.kernels, packed.matrix(), output, 0, inputs, weights.data());
    for (int row = 0; row < kRows; row++) {
      double sum = 0, size = 0;
      for (int i = 0; i < inputs; i++) {
        sum += double(weights[i]) * x[row * inputs + i];
        size += (std::fabs(weights[i]) + 0.1) * std::fabs(x[row * inputs + i]);
      }
      require(std::fabs(out[row * kPadded + output] - sum) <= 1e-6 * size, "a quantized product is wrong");
    }
  }
  for (const int rows : {1, 2, 3, 4, 5, 6, 7, 8, 13, 16}) {
    multiply_groups(packed, 0, 1, nullptr, rows, x.data(), some.data());
    require(std::equal(&some[0], &some[rows * kPadded], out.begin()), "a row's product depends on the other rows");
  }
}

inline void check_products(Runtime runtime) {
  constexpr int8_t kLevels[][16] = {
      {-8, -7, -6, -5, -4, -3, -2, -1, 0, 1, 2, 3, 4, 5, 6, 7},                  // Q4_0
      {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15},                    // Q4_K
      {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12},                 // FP4
      {-128, -101, -80, -63, -48, -35, -23, -11, 0, 12, 24, 37, 51, 67, 86, 127} // too large for 16 bits
  };
  for (const bool is_extreme : {false, true}) {
    check_product(runtime, TSLLM_INT4, kLevels[0], 3, 1, is_extreme);
    check_product(runtime, TSLLM_INT4, nullptr, 22, 2, is_extreme);
    check_product(runtime, TSLLM_INT5, nullptr, 3, 1, is_extreme);
    check_product(runtime, TSLLM_INT5_OFFSET, nullptr, 22, 2, is_extreme);
    check_product(runtime, TSLLM_INT6, nullptr, 21, 1, is_extreme);
  }
  // More blocks than a slice has, in groups that slices cut through.
  check_product(runtime, TSLLM_INT4_OFFSET, kLevels[1], 21, 3, true);
  check_product(runtime, TSLLM_INT4, kLevels[2], 2, 1, true);
  check_product(runtime, TSLLM_INT4_OFFSET, kLevels[3], 23, 23, true);
  check_product(runtime, TSLLM_INT8, nullptr, 21, 7, true);
}

} // namespace tsllm
