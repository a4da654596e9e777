#pragma once

#include <vector>

#include "runtime.h"

namespace tsllm {

// Tiled matrices of one shape: a linear layer, an embedding, or a layer's experts. All weights are held in these.
class Stack {
public:
  Stack(Runtime, const tsllm_stack_config&);

  void set_rows(int64_t first_row, int rows, const void* values, const void* scales);
  void set_bias(const float* values, int64_t size);

  Matrix matrix(int index = 0) const;
  InputKind input_kind() const { return tsllm::input_kind(shape_.format); }
  int strips() const { return shape_.strips; }

  const Runtime runtime;
  const int count, outputs, inputs;

private:
  Matrix shape_;
  int8_t levels_[16];
  std::shared_ptr<uint8_t> cells_;
  std::vector<float> bias_; // [count][strips * kStrip], or empty
};

} // namespace tsllm

struct tsllm_stack : tsllm::Stack {
  using Stack::Stack;
};
