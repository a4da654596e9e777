#pragma once

#include <vector>

#include "pages.h"
#include "runtime.h"

namespace tsllm {

struct Linear {
  Matrix matrix{};
  std::vector<float> bias;
};

struct Layer {
  Linear qkv;     // queries, keys, values
  Linear out;     // attention's output
  Linear gate_up; // a strip of the gate, then the same strip of up
  Linear down;
  std::vector<float> attention_norm, mlp_norm, q_norm, k_norm; // the last two may be empty
};

// A Llama-shaped model's parameters, tiled for the kernels.
class Weights {
public:
  Weights(Runtime, const tsllm_config&);

  void set_rows(int layer, int kind, int first_row, int rows, const void* values, const void* scales);
  void set_bias(int layer, int kind, const float* values, int count);
  void set_norm(int layer, int kind, const float* values, int count);

  const Matrix& head() const { return (config_.tied ? embedding : untied_head_).matrix; }

  Linear embedding;
  std::vector<Layer> layers;
  std::vector<float> final_norm;

private:
  // Where a checkpoint's matrix goes.
  struct Place {
    Linear& linear;
    int rows, columns, first_output;
    bool interleaved;
    int output(int row) const { return first_output + row + (interleaved ? row / kStrip * kStrip : 0); }
  };

  size_t shape_matrices();
  std::vector<Linear*> linears();
  Layer& layer_at(int layer);
  Place place(int layer, int kind);

  Runtime runtime_;
  tsllm_config config_;
  Linear untied_head_;
  Pages pages_;
};

} // namespace tsllm
