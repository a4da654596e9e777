#include "weights.h"

#include <algorithm>

#include "matrix.h"

namespace tsllm {

Weights::Weights(Runtime runtime, const tsllm_config& config)
    : layers(config.layers), final_norm(round_up(config.hidden, kBlock)), runtime_(runtime), config_(config),
      pages_(shape_matrices()) {
  for (Linear* linear : linears())
    linear->matrix.cells = pages_.take<uint8_t>(matrix_bytes(linear->matrix));
  for (Layer& layer : layers)
    layer.attention_norm = layer.mlp_norm = final_norm;
}

// Returns the bytes that the matrices need.
size_t Weights::shape_matrices() {
  const tsllm_config& c = config_;
  const auto shape = [](int format, int outputs, int inputs) {
    return Matrix{nullptr, nullptr, format, ceil_div(outputs, kStrip), ceil_div(inputs, kBlock)};
  };
  embedding.matrix = shape(c.embedding_format, c.vocab, c.hidden);
  untied_head_.matrix = shape(c.embedding_format, c.tied ? 0 : c.vocab, c.hidden);
  for (Layer& layer : layers) {
    layer.qkv.matrix = shape(c.layer_format, (c.heads + 2 * c.kv_heads) * c.head_dim, c.hidden);
    layer.out.matrix = shape(c.layer_format, c.hidden, c.heads * c.head_dim);
    layer.gate_up.matrix = shape(c.layer_format, 2 * round_up(c.intermediate, kStrip), c.hidden);
    layer.down.matrix = shape(c.layer_format, c.hidden, c.intermediate);
  }
  size_t bytes = 0;
  for (Linear* linear : linears())
    bytes += matrix_bytes(linear->matrix) + 2 * kLine;
  return bytes;
}

// In the order that a step reads them.
std::vector<Linear*> Weights::linears() {
  std::vector<Linear*> all;
  for (Layer& layer : layers)
    all.insert(all.end(), {&layer.qkv, &layer.out, &layer.gate_up, &layer.down});
  all.insert(all.end(), {&untied_head_, &embedding});
  return all;
}

Layer& Weights::layer_at(int layer) {
  require(layer >= 0 && layer < config_.layers, "no such layer");
  return layers[layer];
}

Weights::Place Weights::place(int index, int kind) {
  const tsllm_config& c = config_;
  const int q = c.heads * c.head_dim, kv = c.kv_heads * c.head_dim;
  Layer& layer = layer_at(index);
  switch (kind) {
  case TSLLM_EMBEDDING: return {embedding, c.vocab, c.hidden, 0, false};
  case TSLLM_HEAD: return {untied_head_, c.tied ? 0 : c.vocab, c.hidden, 0, false};
  case TSLLM_Q: return {layer.qkv, q, c.hidden, 0, false};
  case TSLLM_K: return {layer.qkv, kv, c.hidden, q, false};
  case TSLLM_V: return {layer.qkv, kv, c.hidden, q + kv, false};
  case TSLLM_O: return {layer.out, c.hidden, q, 0, false};
  case TSLLM_GATE: return {layer.gate_up, c.intermediate, c.hidden, 0, true};
  case TSLLM_UP: return {layer.gate_up, c.intermediate, c.hidden, kStrip, true};
  case TSLLM_DOWN: return {layer.down, c.hidden, c.intermediate, 0, false};
  }
  throw std::invalid_argument("no such kind of matrix");
}

void Weights::set_rows(int layer, int kind, int first_row, int rows, const void* values, const void* scales) {
  const Place to = place(layer, kind);
  const Matrix& m = to.linear.matrix;
  require(first_row >= 0 && rows >= 0 && rows <= to.rows - first_row, "rows outside the matrix");
  require(is_quantized(m.format) == (scales != nullptr), "quantized weights, and no others, come with scales");
  runtime_.pool.run(ceil_div(rows, kStrip), [&](int task, int) {
    for (int row = task * kStrip; row < std::min(rows, (task + 1) * kStrip); row++)
      write_output(runtime_.kernels, m, to.output(first_row + row), to.columns,
                   (const uint8_t*)values + row * row_bytes(m.format, to.columns),
                   scales ? (const Half*)scales + size_t(row) * m.blocks : nullptr);
  });
}

void Weights::set_bias(int layer, int kind, const float* values, int count) {
  const Place to = place(layer, kind);
  require(count == to.rows, "a bias needs one value for each output");
  to.linear.bias.resize(size_t(to.linear.matrix.strips) * kStrip);
  to.linear.matrix.bias = to.linear.bias.data();
  for (int row = 0; row < count; row++)
    to.linear.bias[to.output(row)] = values[row];
}

void Weights::set_norm(int index, int kind, const float* values, int count) {
  Layer& layer = layer_at(index);
  std::vector<float>* const norms[] = {&final_norm, &layer.attention_norm, &layer.mlp_norm, &layer.q_norm,
                                       &layer.k_norm};
  require(kind >= TSLLM_FINAL_NORM && kind <= TSLLM_K_NORM, "no such kind of norm");
  require(count == (kind >= TSLLM_Q_NORM ? config_.head_dim : config_.hidden), "a norm has the wrong size");
  norms[kind]->assign(values, values + count);
  norms[kind]->resize(round_up(count, kBlock));
}

} // namespace tsllm
