#include "model/blocks/filter.h"

namespace tsllm {
namespace {

class ShortConv : public Block {
public:
  ShortConv(Context& c, const tsllm_short_conv& s)
      : Block(c), wiring_(c, s.wiring), value_(required_weights(s.value, kAnySize, c.hidden)),
        channels_(value_.outputs), in_gate_(required_weights(s.in_gate, channels_, c.hidden)),
        out_gate_(required_weights(s.out_gate, channels_, c.hidden)),
        out_(required_weights(s.out, c.hidden, channels_)), filter_(c, s.filter, channels_) {}

  bool remembers() const override { return true; }
  void check() const override { filter_.check(); }

  void run() override {
    Input input = wiring_.input(context_);
    const Product in_gate = into_scratch(input, &in_gate_), out_gate = into_scratch(input, &out_gate_);
    const Product value = into_scratch(input, &value_);
    multiply(input, {in_gate, out_gate, value});
    each_row([&](int row) { kernels_.apply_gate(value.out[row], in_gate.out[row], channels_, Gating::kPlain); });
    const Buffer filtered = in_gate.out;
    filter_.run(value.out, filtered, false, [&](int row, int first, int count) {
      kernels_.apply_gate(filtered[row] + first, out_gate.out[row] + first, std::min(count, channels_ - first),
                          Gating::kPlain);
    });
    wiring_.finish(context_, out_, filtered);
  }

private:
  Wiring wiring_;
  const PackedWeights& value_;
  int channels_;
  const PackedWeights &in_gate_, &out_gate_, &out_;
  Filter filter_;
};

} // namespace

std::unique_ptr<Block> make_block(Context& c, const tsllm_short_conv& s) { return std::make_unique<ShortConv>(c, s); }

} // namespace tsllm
