#include "model.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "matrix.h"
#include "tasks.h"

namespace tsllm {
namespace {

const tsllm_config& checked(const tsllm_config& c) {
  for (const int size : {c.layers, c.hidden, c.intermediate, c.heads, c.kv_heads, c.head_dim, c.vocab, c.max_rows})
    require(size > 0 && size <= 1 << 24, "a model's sizes must be between 1 and 2^24");
  require(int64_t(c.heads) * c.head_dim <= 1 << 24, "the attention heads are too large");
  require(c.head_dim % 2 == 0, "RoPE needs an even head size");
  for (const int format : {c.layer_format, c.embedding_format})
    require(format >= TSLLM_F32 && format <= TSLLM_INT4, "no such weight format");
  require(std::all_of(c.windows, c.windows + c.layers, [](int w) { return w >= 0; }), "a window cannot be negative");
  return c;
}

// Room for any tile size.
size_t activation_floats(int rows, int size) { return size_t(rows + 16) * round_up(size, kBlock); }

} // namespace

Model::Model(Runtime runtime, const tsllm_config& c)
    : runtime_(runtime), config_(checked(c)), frequencies_(c.rope_frequencies, c.rope_frequencies + c.head_dim / 2),
      windows_(c.windows, c.windows + c.layers), weights(runtime, c), attention_(runtime, c),
      hidden_stride_(round_up(c.hidden, kStrip)), qkv_stride_(weights.layers[0].qkv.matrix.strips * kStrip),
      attended_stride_(round_up(c.heads * c.head_dim, kBlock)),
      pages_(sizeof(float) * activation_floats(c.max_rows, 2 * (hidden_stride_ + attended_stride_) + qkv_stride_ +
                                                               c.head_dim + round_up(c.intermediate, kBlock))) {
  residual_ = pages_.take<float>(c.max_rows * hidden_stride_);
  qkv_ = pages_.take<float>(c.max_rows * qkv_stride_);
  attended_ = pages_.take<float>(c.max_rows * attended_stride_);
  cos_sin_ = pages_.take<float>(size_t(c.max_rows) * c.head_dim);
  input_.data = pages_.take<float>(activation_floats(c.max_rows, std::max(hidden_stride_, attended_stride_)));
  gated_ = {pages_.take<float>(activation_floats(c.max_rows, c.intermediate)), ceil_div(c.intermediate, kBlock),
            is_quantized(c.layer_format)};
}

void Model::forward(const tsllm_step& step) {
  const tsllm_config& c = config_;
  read_step(step);
  embed(step.tokens);
  for (int index = 0; index < c.layers; index++) {
    const Layer& layer = weights.layers[index];
    write_input(layer.qkv.matrix, residual_, c.hidden, layer.attention_norm.data());
    multiply(layer.qkv.matrix, input_, qkv_, false);
    rotate_and_cache(index);
    if (index == c.layers - 1)
      keep_logit_rows(step);
    attention_.run(index, {windows_[index]}, step_.sequences, qkv_, qkv_stride_, attended_, attended_stride_);
    write_input(layer.out.matrix, attended_, c.heads * c.head_dim, nullptr);
    multiply(layer.out.matrix, input_, residual_, true);

    write_input(layer.gate_up.matrix, residual_, c.hidden, layer.mlp_norm.data());
    gate(layer.gate_up.matrix);
    multiply(layer.down.matrix, gated_, residual_, true);
  }
  write_input(weights.head(), residual_, c.hidden, weights.final_norm.data());
  multiply(weights.head(), input_, step.logits, false);
}

// Checks every number that becomes an address.
void Model::read_step(const tsllm_step& step) {
  require(step.num_tokens <= config_.max_rows, "the step has more tokens than the model was made for");
  step_.read(step, config_.kv_blocks);
  rows_ = int(step_.slots.size());
  int logit_rows = 0;
  for (int i = 0; i < step.num_spans; i++) {
    const tsllm_span& span = step.spans[i];
    require(span.logits >= 0 && span.logits <= span.tokens, "a span wants more logits than it has tokens");
    logit_rows += span.logits;
  }
  require(logit_rows <= step.max_logit_rows, "the step wants more logits than there is room for");
  for (int row = 0; row < rows_; row++)
    require(step.tokens[row] >= 0 && step.tokens[row] < config_.vocab, "a token id is outside the vocabulary");
}

// Calls f(strip, first_row, rows) until every strip has met every row.
template <class F> void Model::for_each_strip(const Activations& input, int strips, const F& f) {
  if (rows_ == 0)
    return;
  const int chunk = chunk_rows(runtime_.kernels, input, rows_);
  runtime_.pool.run(ceil_div(rows_, chunk) * strips, [&](int task, int) {
    const int first_row = task / strips * chunk;
    f(task % strips, first_row, std::min(chunk, rows_ - first_row));
  });
}

void Model::embed(const int32_t* tokens) {
  const int half = config_.head_dim / 2;
  for_each_row(runtime_.pool, rows_, [&](int row) {
    read_output(runtime_.kernels, weights.embedding.matrix, tokens[row], residual_ + row * hidden_stride_);
    float* cos_sin = cos_sin_ + size_t(row) * config_.head_dim;
    for (int i = 0; i < half; i++) {
      const float angle = float(step_.slots[row].position) * frequencies_[i];
      cos_sin[i] = std::cos(angle) * config_.rope_scale;
      cos_sin[half + i] = std::sin(angle) * config_.rope_scale;
    }
  });
}

void Model::rotate_and_cache(int index) {
  const tsllm_config& c = config_;
  const Kernels& kernels = runtime_.kernels;
  const Layer& layer = weights.layers[index];
  const float* q_norm = layer.q_norm.empty() ? nullptr : layer.q_norm.data();
  const float* k_norm = layer.k_norm.empty() ? nullptr : layer.k_norm.data();
  const float query_scale = 1 / std::sqrt(float(c.head_dim));
  for_each_row(runtime_.pool, rows_, [&](int row) {
    const float* cos_sin = cos_sin_ + size_t(row) * c.head_dim;
    float* head = qkv_ + row * qkv_stride_;
    for (int h = 0; h < c.heads; h++, head += c.head_dim)
      kernels.rotate(head, c.head_dim, q_norm, c.norm_eps, cos_sin, query_scale);
    for (int h = 0; h < c.kv_heads; h++, head += c.head_dim) {
      kernels.rotate(head, c.head_dim, k_norm, c.norm_eps, cos_sin, 1);
      kernels.write_kv(attention_.head(index, h), step_.slots[row].block, step_.slots[row].position % kKvBlock, head,
                       head + c.kv_heads * c.head_dim, c.head_dim);
    }
  });
}

// Once the last layer has cached its keys and values, the other rows have no further use.
void Model::keep_logit_rows(const tsllm_step& step) {
  rows_ = 0;
  for (int i = 0; i < step.num_spans; i++) {
    Rows& rows = step_.sequences[i];
    const int count = step.spans[i].logits, skipped = rows.count - count, from = rows.first + skipped;
    std::memmove(residual_ + rows_ * hidden_stride_, residual_ + from * hidden_stride_,
                 count * hidden_stride_ * sizeof(float));
    std::memmove(qkv_ + rows_ * qkv_stride_, qkv_ + from * qkv_stride_, count * qkv_stride_ * sizeof(float));
    rows = {rows_, count, rows.position + skipped, rows.table};
    rows_ += count;
  }
}

void Model::write_input(const Matrix& consumer, const float* x, int size, const float* norm) {
  input_.blocks = consumer.blocks;
  input_.quantized = is_quantized(consumer.format);
  const size_t stride = size_t(consumer.blocks) * kBlock;
  for_each_row(runtime_.pool, rows_, [&](int row) {
    runtime_.kernels.write_row(input_, row, x + row * stride, norm, size, config_.norm_eps);
  });
}

void Model::multiply(const Matrix& m, const Activations& input, float* out, bool accumulate) {
  const size_t stride = size_t(m.strips) * kStrip;
  for_each_strip(input, m.strips, [&](int strip, int first_row, int rows) {
    runtime_.kernels.linear(
        {&m, strip, input, first_row, rows, out + first_row * stride + strip * kStrip, stride, accumulate});
  });
}

// A strip of the gate and one of up make exactly one block of the down projection's input.
void Model::gate(const Matrix& m) {
  static_assert(kStrip == kBlock);
  for_each_strip(input_, gated_.blocks, [&](int block, int first_row, int rows) {
    alignas(kLine) float gate_up[kMostChunkRows * 2 * kStrip];
    for (int part = 0; part < 2; part++)
      runtime_.kernels.linear(
          {&m, 2 * block + part, input_, first_row, rows, gate_up + part * kStrip, 2 * kStrip, false});
    runtime_.kernels.write_swiglu(gated_, first_row, rows, block, gate_up);
  });
}

} // namespace tsllm
