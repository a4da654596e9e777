// Mamba-2. Each channel has a state of its own, and a group's channels share B and C. So a group is cut into slices of
// kPanel channels, whatever its heads' size, and a task takes a few slices through a span's tokens.
#include "model/blocks/filter.h"

namespace tsllm {
namespace {

const tsllm_mamba2& checked(const tsllm_mamba2& m) {
  for (const int size : {m.heads, m.head_dim, m.groups, m.state_dim})
    require(size > 0 && size <= 1 << 11, "Mamba-2's heads, groups and their sizes must be between 1 and 2048");
  require(m.heads % m.groups == 0, "Mamba-2's heads must be a multiple of its groups");
  require(m.skip.data && m.out_norm.weight.data, "Mamba-2 lacks its skip connection or its norm");
  require(m.min_step <= m.max_step, "Mamba-2's limits for a time step are out of order");
  return m;
}

class Mamba2 : public Block {
public:
  Mamba2(Context& c, const tsllm_mamba2& m)
      : Block(c), wiring_(c, checked(m).wiring), heads_(m.heads), head_dim_(m.head_dim), groups_(m.groups),
        state_dim_(m.state_dim), channels_(heads_ * head_dim_), group_channels_(channels_ / groups_),
        group_slices_(ceil_div(group_channels_, kPanel)), slices_(groups_ * group_slices_),
        slice_floats_(size_t(state_dim_) * kPanel), min_step_(m.min_step), max_step_(m.max_step),
        gate_(required_weights(m.gate, channels_, c.hidden)),
        xbc_(required_weights(m.xbc, channels_ + 2 * groups_ * state_dim_, c.hidden)),
        step_(required_weights(m.step, heads_, c.hidden)), out_(required_weights(m.out, c.hidden, channels_)),
        filter_(c, m.filter, xbc_.outputs), decay_(m.log_rate, m.step_bias, heads_), out_norm_(m.out_norm, channels_),
        skip_(channels_), states_(c, slices_ * slice_floats_) {
    const Vector skip(m.skip, heads_);
    for (int channel = 0; channel < channels_; channel++)
      skip_[channel] = skip[channel / head_dim_];
  }

  bool remembers() const override { return true; }
  void check() const override { states_.check(); }

  void run() override {
    Input input = wiring_.input(context_);
    const Product gate = into_scratch(input, &gate_), xbc = into_scratch(input, &xbc_);
    const Product step = into_scratch(input, &step_);
    multiply(input, {gate, xbc, step});
    const Inputs in = {take(xbc_.outputs), step.out, take(heads_), gate.out};
    filter_.run(xbc.out, in.xbc, true, [&](int row, int first, int) {
      if (first == 0)
        discretize(in.steps[row], in.decays[row]);
    });
    scan(in);
    finish(in.gated);
  }

private:
  // So many tokens' B and C stay in the first-level cache while a task's slices pass.
  static constexpr int kTokensAtOnce = 16;
  static constexpr int kMostTaskSlices = 8;

  struct Inputs {
    Buffer xbc, steps, decays;
    Buffer gated; // the gate, which the result replaces
  };

  void discretize(float* steps, float* decays) const {
    for (int head = 0; head < heads_; head++) {
      steps[head] = std::clamp(decay_.step(head, steps[head]), min_step_, max_step_);
      decays[head] = decay_.over(head, steps[head]);
    }
  }

  void scan(const Inputs& in) const {
    const std::vector<Span>& spans = context_.batch.spans;
    const int threads = runtime_.pool.threads(); // the longest span alone has a whole number of tasks for each
    const int parts = std::min(slices_, round_up(ceil_div(slices_, kMostTaskSlices), threads));
    const size_t floats = ceil_div(slices_, parts) * slice_floats_;
    float* work = runtime_.scratch.take<float>(floats * threads);
    runtime_.pool.run(int(spans.size()) * parts, [&](int task, int thread) {
      const Span& span = spans[task / parts];
      const int part = task % parts, begin = slices_ * part / parts, end = slices_ * (part + 1) / parts;
      states_.advance(span, begin * slice_floats_, (end - begin) * slice_floats_, work + thread * floats, kTokensAtOnce,
                      [&](int row, int count, const float* from, float* to) {
                        for (int slice = begin; slice < end; slice++, from += slice_floats_, to += slice_floats_)
                          scan_slice(in, slice, row, count, from, to);
                      });
    });
  }

  void scan_slice(const Inputs& in, int slice, int row, int count, const float* from, float* to) const {
    const int group = slice / group_slices_, within = slice % group_slices_ * kPanel;
    const int first = group * group_channels_ + within, head = first / head_dim_;
    const float* b = in.xbc[row] + channels_ + group * state_dim_;
    kernels_.selective_scan({from, to, state_dim_, count, std::min(kPanel, group_channels_ - within), head_dim_,
                             (head + 1) * head_dim_ - first, in.xbc[row] + first, b, b + groups_ * state_dim_,
                             in.xbc.stride, in.steps[row] + head, in.decays[row] + head, in.steps.stride, &skip_[first],
                             in.gated[row] + first, in.gated.stride});
  }

  void finish(Buffer gated) const {
    if (groups_ == 1) { // the norm is then a part of the rows' tiling
      Input normed = out_norm_.input(context_, gated);
      return multiply(normed, {wiring_.output(out_)});
    }
    for_each_part(runtime_.pool, rows(), groups_, [&](int row, int begin, int end) {
      for (int first = begin * group_channels_; first < end * group_channels_; first += group_channels_)
        kernels_.normalize(gated[row] + first, gated[row] + first, out_norm_.weight.data() + first, group_channels_,
                           out_norm_.eps, 1, false);
    });
    wiring_.finish(context_, out_, gated);
  }

  Wiring wiring_;
  int heads_, head_dim_, groups_, state_dim_, channels_, group_channels_, group_slices_, slices_;
  size_t slice_floats_;
  float min_step_, max_step_;
  const PackedWeights &gate_, &xbc_, &step_, &out_;
  Filter filter_;
  Decay decay_;
  Norm out_norm_;
  std::vector<float> skip_; // for each channel
  States states_;
};

} // namespace

std::unique_ptr<Block> make_block(Context& c, const tsllm_mamba2& m) { return std::make_unique<Mamba2>(c, m); }

} // namespace tsllm
