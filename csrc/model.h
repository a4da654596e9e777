#pragma once

#include "attention.h"
#include "weights.h"

namespace tsllm {

// One step of a Llama-shaped decoder.
class Model {
public:
  Model(Runtime, const tsllm_config&);

  void forward(const tsllm_step&);

private:
  void read_step(const tsllm_step&);
  void embed(const int32_t* tokens);
  void rotate_and_cache(int layer);
  void keep_logit_rows(const tsllm_step&);
  void write_input(const Matrix& consumer, const float* x, int size, const float* norm);
  void multiply(const Matrix&, const Activations&, float* out, bool accumulate);
  void gate(const Matrix& gate_up);
  template <class F> void for_each_strip(const Activations&, int strips, const F&);

  Runtime runtime_;
  tsllm_config config_;
  std::vector<float> frequencies_;
  std::vector<int> windows_;

public:
  Weights weights;

private:
  Attention attention_;

  int rows_ = 0;
  StepRows step_;

  // Rows are padded to whole strips, and the padding stays zero.
  size_t hidden_stride_, qkv_stride_, attended_stride_;
  Pages pages_;
  float* residual_; // [rows][hidden]
  float* qkv_;      // [rows][(heads + 2 kv_heads) * head_dim]
  float* attended_; // [rows][heads * head_dim]
  float* cos_sin_;  // [rows][head_dim]
  Activations input_, gated_;
};

} // namespace tsllm
