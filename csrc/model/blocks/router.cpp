#include "model/blocks/router.h"

#include <cfloat>

namespace tsllm {

constexpr float kClosed = -FLT_MAX, kTaken = -INFINITY;

// The first of the largest. It is a valid index even among NaNs.
static int take_best(float* ranks, int count) {
  const int best = int(std::max_element(ranks, ranks + count) - ranks);
  ranks[best] = kTaken;
  return best;
}

Router::Router(const Context& c, const tsllm_router& r, int experts)
    : top_k(r.top_k), context_(c), projection_(required_weights(r.projection, experts, c.hidden)),
      norm_(r.norm, c.hidden), choice_bias_(r.choice_bias, experts), expert_scale_(r.expert_scale, experts),
      experts_(experts), groups_(r.groups), top_groups_(r.top_groups), group_best_(r.group_best), sigmoid_(r.sigmoid),
      normalize_(r.normalize) {
  require(top_k > 0 && top_k <= experts, "a token uses from one expert to all of them");
  require(expert_scale_.data(), "a router lacks its scales");
  require(top_groups_ > 0 && top_groups_ <= groups_ && experts % groups_ == 0, "the experts do not form such groups");
  require(top_groups_ == groups_ || (group_best_ >= 1 && group_best_ <= std::min(2, experts / groups_)),
          "a group is ranked by one or two of its experts");
}

const Route* Router::route(Input& shared, Buffer stream) const {
  const Runtime runtime = context_.runtime;
  Input own = norm_.input(context_, stream);
  Input& input = norm_.weight.data() ? own : shared;
  const Product scores = into_scratch(input, &projection_);
  multiply(input, {scores});
  const Buffer ranks = Buffer::take(runtime.scratch, input.rows, experts_ + groups_);
  Route* routes = runtime.scratch.take<Route>(size_t(input.rows) * top_k);
  for_each_row(runtime.pool, input.rows,
               [&](int row) { route_row(scores.out[row], ranks[row], routes + size_t(row) * top_k); });
  return routes;
}

void Router::route_row(float* scores, float* ranks, Route* routes) const {
  const Kernels& kernels = context_.runtime.kernels;
  float total = 1;
  if (sigmoid_) {
    for (int e = 0; e < experts_; e++)
      ranks[e] = scores[e] = sigmoid(scores[e]);
  } else {
    std::copy_n(scores, experts_, ranks); // logits rank as their softmax does, and never underflow into a tie
    kernels.exponentiate(ranks, experts_, kernels.largest(ranks, experts_), 1, scores);
    total = kernels.sum_above(scores, experts_, -1);
  }
  for (int e = 0; choice_bias_.data() && e < experts_; e++)
    ranks[e] = scores[e] / total + choice_bias_[e];
  if (top_groups_ < groups_)
    close_groups(ranks, ranks + experts_);

  float chosen = 1e-20f;
  for (int k = 0; k < top_k; k++) {
    routes[k].expert = take_best(ranks, experts_);
    chosen += scores[routes[k].expert];
  }
  for (Route* route = routes; route < routes + top_k; route++)
    route->weight = scores[route->expert] / (normalize_ ? chosen : total) * expert_scale_[route->expert];
}

void Router::close_groups(float* ranks, float* group_ranks) const {
  const int size = experts_ / groups_;
  for (int group = 0; group < groups_; group++) {
    float first = kClosed, second = kClosed;
    for (const float* rank = ranks + group * size; rank < ranks + (group + 1) * size; rank++) {
      second = std::max(second, std::min(first, *rank));
      first = std::max(first, *rank);
    }
    group_ranks[group] = group_best_ == 1 ? first : first + second;
  }
  for (int open = 0; open < top_groups_; open++)
    take_best(group_ranks, groups_);
  for (int group = 0; group < groups_; group++)
    if (group_ranks[group] != kTaken)
      std::fill_n(ranks + group * size, size, kClosed);
}

} // namespace tsllm
