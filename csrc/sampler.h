#pragma once

#include <vector>

#include "runtime.h"

namespace tsllm {

// Chooses tokens without sorting a vocabulary.
class Sampler {
public:
  explicit Sampler(Runtime runtime) : runtime_(runtime), scratch_(runtime.pool.threads()) {}

  void sample(tsllm_draw* draws, int count, int vocab);

  struct Scratch {
    std::vector<float> weights, candidates, chunk_sums;
    std::vector<int> counts; // all zero between draws
  };

private:
  Runtime runtime_;
  std::vector<Scratch> scratch_;
};

} // namespace tsllm
