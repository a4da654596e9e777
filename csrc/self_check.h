#pragma once

#include <vector>

#include "runtime.h"

namespace tsllm {

// A random model with biases, QK norm and a window in its first layer.
struct Trial {
  int weight_format, kv_format;
  int hidden = 72, intermediate = 100, heads = 4, kv_heads = 2, head_dim = 72, vocab = 50;
  int tokens = 21, window = 9;
};

// The logits of every token, computed `chunk` tokens a step.
std::vector<float> trial_logits(Runtime, const Trial&, int chunk);

// Throws unless the runtime's kernels agree with the portable ones.
void self_check(Runtime, const Trial&);

} // namespace tsllm
