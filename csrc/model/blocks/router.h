#pragma once

#include "model/blocks/block.h"

namespace tsllm {

struct Route {
  int expert;
  float weight;
};

// Chooses each token's experts.
class Router {
public:
  Router(const Context&, const tsllm_router&, int experts);

  // Returns [rows][top_k] routes in scratch memory. `shared` is the experts' input, and `stream` what that is made
  // from.
  const Route* route(Input& shared, Buffer stream) const;

  const int top_k;

private:
  void route_row(float* scores, float* ranks, Route*) const;
  void close_groups(float* ranks, float* group_ranks) const;

  const Context& context_;
  const PackedWeights& projection_;
  Norm norm_;
  Vector choice_bias_, expert_scale_;
  int experts_, groups_, top_groups_, group_best_;
  bool sigmoid_, normalize_;
};

} // namespace tsllm
