#pragma once

#include <vector>

#include "runtime/runtime.h"

namespace tsllm {

// A small random model with every kind of block.
struct TestModel {
  int weight_format, kv_format;
  int hidden = 72, intermediate = 100, heads = 4, kv_heads = 2, head_dim = 72, vocab = 50;
  int tokens = 21, window = 9;
};

// The logits of every token, computed `chunk` tokens a step.
std::vector<float> test_logits(Runtime, const TestModel&, int chunk);

// Throws unless the runtime's kernels agree with the portable ones.
void self_check(Runtime, const TestModel&);

} // namespace tsllm
