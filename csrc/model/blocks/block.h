// What all blocks share. ../blocks.h says what each computes.
#pragma once

#include <cmath>
#include <memory>
#include <vector>

#include "runtime/tasks.h"
#include "weights/products.h"

namespace tsllm {

struct Rope {
  std::vector<float> frequencies;
  std::vector<float> axes; // empty if it has none
  int distance;
  float scale;
  Buffer cos_sin; // of the step's rows

  int pairs() const { return int(frequencies.size()); }
};

// The residual streams of a model with hyper-connections. A row has them side by side, and then a weight for each.
struct HyperStreams {
  Buffer rows;
  int count; // 0 in other models
};

// A model's sizes, and the step in progress.
struct Context {
  Runtime runtime;
  int hidden, vocab, outputs, max_rows, state_slots;
  Buffer streams[TSLLM_STREAMS] = {};
  std::vector<Rope> ropes = {};
  Batch batch = {};
  Buffer logits = {};
  std::vector<tsllm_region> state_regions = {}; // each States enters its own
  HyperStreams hyper = {};

  Buffer stream(int index) const {
    require(index >= 0 && index < TSLLM_STREAMS, "no such stream");
    return streams[index];
  }

  void fill_ropes() const {
    for_each_row(runtime.pool, batch.size(), [&](int row) {
      for (const Rope& rope : ropes)
        for (int i = 0; i < rope.pairs(); i++) {
          const Row& own = batch.rows[row];
          const float angle =
              float(rope.axes.empty() ? own.position : own.detail.axes[int(rope.axes[i])]) * rope.frequencies[i];
          rope.cos_sin[row][i] = std::cos(angle) * rope.scale;
          rope.cos_sin[row][rope.pairs() + i] = std::sin(angle) * rope.scale;
        }
    });
  }
};

// A constructor checks the block's shapes, so that run() need not.
class Block {
public:
  explicit Block(Context& context) : context_(context), runtime_(context.runtime), kernels_(runtime_.kernels) {}
  virtual ~Block() = default;

  // Whether it writes to a cache or a state, and so needs every token.
  virtual bool remembers() const { return false; }
  // Throws if the step would make it read or write out of bounds.
  virtual void check() const {}
  // Called with at least one row, and with the scratch memory empty.
  virtual void run() = 0;

protected:
  int rows() const { return context_.batch.size(); }
  template <class F> void each_row(const F& f) const { for_each_row(runtime_.pool, rows(), f); }
  Buffer take(int width) const { return Buffer::take(runtime_.scratch, rows(), width); }

  Context& context_;
  const Runtime runtime_;
  const Kernels& kernels_;
};

std::unique_ptr<Block> make_block(Context&, const tsllm_embed&);
std::unique_ptr<Block> make_block(Context&, const tsllm_wiring&);
std::unique_ptr<Block> make_block(Context&, const tsllm_attention&);
std::unique_ptr<Block> make_block(Context&, const tsllm_latent_attention&);
std::unique_ptr<Block> make_block(Context&, const tsllm_mlp&);
std::unique_ptr<Block> make_block(Context&, const tsllm_experts&);
std::unique_ptr<Block> make_block(Context&, const tsllm_short_conv&);
std::unique_ptr<Block> make_block(Context&, const tsllm_delta_rule&);
std::unique_ptr<Block> make_block(Context&, const tsllm_mamba2&);
std::unique_ptr<Block> make_block(Context&, const tsllm_layer_input&);
std::unique_ptr<Block> make_block(Context&, const tsllm_keep_wanted&);
std::unique_ptr<Block> make_block(Context&, const tsllm_head&);
std::unique_ptr<Block> make_block(Context&, const tsllm_layer_norm&);
std::unique_ptr<Block> make_block(Context&, const tsllm_add_given&);
std::unique_ptr<Block> make_block(Context&, const tsllm_expand_streams&);
std::unique_ptr<Block> make_block(Context&, const tsllm_hyper_connection&);
std::unique_ptr<Block> make_block(Context&, const tsllm_inject_streams&);
std::unique_ptr<Block> make_block(Context&, const tsllm_ngram_embedding&);

constexpr int kAnySize = -1;

inline const PackedWeights* optional_weights(const PackedWeights* packed, int outputs, int inputs, int count = 1) {
  require(!packed || ((outputs == kAnySize || packed->outputs == outputs) &&
                      (inputs == kAnySize || packed->inputs == inputs) && packed->count == count),
          "a matrix has the wrong shape for its block");
  return packed;
}

inline const PackedWeights& required_weights(const PackedWeights* packed, int outputs, int inputs, int count = 1) {
  require(packed, "a block lacks a matrix");
  return *optional_weights(packed, outputs, inputs, count);
}

// A copy of an optional vector, padded with zeros to whole blocks.
class Vector {
public:
  Vector(const tsllm_vector& given, int size) {
    if (!given.data)
      return;
    require(given.size == size, "a vector has the wrong size for its block");
    values_.assign(given.data, given.data + size);
    values_.resize(round_up(size, kBlock));
  }

  // Null if it is absent.
  const float* data() const { return values_.empty() ? nullptr : values_.data(); }
  float operator[](int index) const { return values_[index]; }

private:
  std::vector<float> values_;
};

// An optional RMS norm of `size` numbers.
struct Norm {
  Norm(const tsllm_norm& given, int size) : weight(given.weight, size), size(size), eps(given.eps) {}

  void apply(const Kernels& kernels, float* out, const float* x, float scale = 1, bool accumulate = false) const {
    kernels.normalize(out, x, weight.data(), size, eps, scale, accumulate);
  }
  Input input(const Context& c, Buffer x) const { return {c.runtime, c.batch, x, weight.data(), eps}; }

  Vector weight;
  int size;
  float eps;
};

struct Wiring {
  Wiring(const Context& c, const tsllm_wiring& w)
      : norm(w.norm, c.hidden), from(c.stream(w.input)), to(c.stream(w.output)), accumulate(w.accumulate),
        scale(w.scale) {}

  Input input(const Context& c) const { return norm.input(c, from); }
  Product output(const PackedWeights& last) const { return {&last, to, accumulate, scale}; }
  // A block's last product, from rows of floats.
  void finish(const Context& c, const PackedWeights& last, Buffer x) const {
    Input inner(c.runtime, c.batch, x);
    multiply(inner, {output(last)});
  }

  Norm norm;
  Buffer from, to;
  bool accumulate;
  float scale;
};

inline float sigmoid(float x) { return 1 / (1 + std::exp(-x)); }

} // namespace tsllm
