#pragma once

#include <vector>

#include "runtime/runtime.h"

namespace tsllm {

// Chooses tokens without sorting a vocabulary.
class Sampler {
public:
  explicit Sampler(Runtime runtime) : runtime_(runtime) {}

  void sample(tsllm_sample_row* rows, int count, int vocab);

  struct Buffers {
    std::vector<float> weights, candidates, chunk_sums;
    std::vector<int> counts; // all zero between rows
  };

private:
  Runtime runtime_;
  std::vector<Buffers> buffers_; // one for each row that has been in work at once
};

} // namespace tsllm
