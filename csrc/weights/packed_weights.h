#pragma once

#include <vector>

#include "runtime/runtime.h"

namespace tsllm {

// Tiled matrices of one shape: a linear layer, an embedding, or a layer's experts. All weights are held in these.
class PackedWeights {
public:
  PackedWeights(Runtime, const tsllm_packed_config&);

  void set_rows(int64_t first_row, int rows, const void* values, const void* scales);
  void set_bias(const float* values, int64_t size);
  void set_adapter(int number, const tsllm_adapter&);
  void remove_adapter(int number);

  // Null if the adapter of this number does not change this matrix.
  const tsllm_adapter* adapter(int number) const {
    return size_t(number) < adapters_.size() && adapters_[number].rank ? &adapters_[number] : nullptr;
  }
  int largest_rank() const { return largest_rank_; }
  Matrix matrix(int index = 0) const;
  InputKind input_kind() const { return tsllm::input_kind(shape_.format); }
  int panels() const { return shape_.panels; }

  const Runtime runtime;
  const int count, outputs, inputs;

private:
  Matrix shape_;
  int8_t levels_[16];
  std::shared_ptr<uint8_t> cells_;
  std::vector<float> bias_; // [count][panels * kPanel], or empty
  std::vector<tsllm_adapter> adapters_;
  int largest_rank_ = 0;
};

} // namespace tsllm

struct tsllm_packed : tsllm::PackedWeights {
  using PackedWeights::PackedWeights;
};
