#pragma once

#include "model/blocks/block.h"

namespace tsllm {

// Of all the residual streams, side by side.
inline int hyper_width(const Context& c) {
  require(c.hyper.count, "a block needs several residual streams, and the model has one");
  return c.hyper.count * c.hidden;
}

// An RMS norm of each residual stream by itself, with its own part of the weight.
class StreamNorm {
public:
  StreamNorm(const Context& c, const tsllm_norm& norm)
      : context_(c), weight_(norm.weight, hyper_width(c)), eps_(norm.eps) {
    require(weight_.data(), "a block lacks the norm of its residual streams");
  }

  // `x` and `out` are that stream's numbers alone.
  void apply(int stream, float* out, const float* x) const {
    const int hidden = context_.hidden;
    context_.runtime.kernels.normalize(out, x, weight_.data() + stream * hidden, hidden, eps_, 1, false);
  }

private:
  const Context& context_;
  Vector weight_;
  float eps_;
};

} // namespace tsllm
