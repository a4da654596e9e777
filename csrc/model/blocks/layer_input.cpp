#include "model/blocks/block.h"
#include "weights/matrix.h"

namespace tsllm {
namespace {

class LayerInput : public Block {
public:
  LayerInput(Context& c, const tsllm_layer_input& l)
      : Block(c), wiring_(c, l.wiring), gate_(required_weights(l.gate, kAnySize, c.hidden)), size_(gate_.outputs),
        out_(required_weights(l.out, c.hidden, size_)), projection_(required_weights(l.context, size_, c.hidden)),
        table_(optional_weights(l.table, kAnySize, kAnySize)), norm_(l.context_norm, size_), activation_(l.activation),
        source_(c.stream(l.source)), first_column_(l.first_column), context_scale_(l.context_scale),
        table_scale_(l.table_scale), mix_scale_(l.mix_scale) {
    require(!table_ || (table_->outputs >= c.vocab && first_column_ >= 0 && first_column_ <= table_->inputs - size_),
            "a layer's inputs are outside their table");
  }

  void run() override {
    Input input = wiring_.input(context_), source(runtime_, context_.batch, source_);
    const Product gate = into_scratch(input, &gate_);
    const Buffer own = take(size_), looked_up = take(size_);
    multiply(input, {gate});
    multiply(source, {{&projection_, own, false, context_scale_}});
    const Activations inner = take_activations(runtime_, out_, rows());
    each_row([&](int row) {
      norm_.apply(kernels_, own[row], own[row], mix_scale_);
      if (table_) {
        read_output(kernels_, table_->matrix(), context_.batch.rows[row].token, first_column_, size_, looked_up[row]);
        kernels_.normalize(own[row], looked_up[row], nullptr, size_, 0, table_scale_ * mix_scale_, true);
      }
      for (int block = 0; block < inner.blocks; block += input_group(inner))
        kernels_.write_gated(inner, row, 1, block, gate.out[row] + block * kBlock, own[row] + block * kBlock,
                             activation_);
    });
    Input gated(runtime_, context_.batch, inner);
    multiply(gated, {wiring_.output(out_)});
  }

private:
  Wiring wiring_;
  const PackedWeights& gate_;
  int size_;
  const PackedWeights &out_, &projection_;
  const PackedWeights* table_;
  Norm norm_;
  tsllm_activation activation_;
  Buffer source_;
  int first_column_;
  float context_scale_, table_scale_, mix_scale_;
};

} // namespace

std::unique_ptr<Block> make_block(Context& c, const tsllm_layer_input& l) { return std::make_unique<LayerInput>(c, l); }

} // namespace tsllm
