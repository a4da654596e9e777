#include "model/blocks/block.h"

namespace tsllm {
namespace {

class Mlp : public Block {
public:
  Mlp(Context& c, const tsllm_mlp& m)
      : Block(c), wiring_(c, m.wiring), gate_(required_weights(m.gate, kAnySize, c.hidden)),
        up_(optional_weights(m.up, gate_.outputs, c.hidden)), down_(required_weights(m.down, c.hidden, gate_.outputs)),
        output_gate_(optional_weights(m.output_gate, 1, c.hidden)), activation_(m.activation) {
    require(!up_ || gate_.input_kind() == up_->input_kind(),
            "a gate and its up projection are both quantized, or neither");
  }

  void run() override {
    Input input = wiring_.input(context_);
    const Activations x = input.tiled_for(gate_), inner = take_activations(runtime_, down_, rows());
    const int chunk = shared_chunk_rows(runtime_, x, rows(), inner.blocks);
    const Adaptation adapted_gate(context_.batch, &gate_, x), adapted_up(context_.batch, up_, x);
    Adaptation::lower({&adapted_gate, &adapted_up});
    const Matrix up = up_ ? up_->matrix() : Matrix{};
    const bool is_refined = input.remainders.rows && is_int8(inner.kind);
    const Buffer exact =
        is_refined ? Buffer::take(runtime_.scratch, int(input.remainders.rows->size()), down_.inputs) : Buffer{};
    const int chunks = ceil_div(rows(), chunk);
    GatedJob job(runtime_, inner, chunks, std::min(chunk, rows()), activation_);
    runtime_.pool.run_sweeps({{chunks, job.tasks_per_chunk}}, [&](int task, int) {
      const int first = task / job.tasks_per_chunk * chunk, count = std::min(chunk, rows() - first);
      job.run(task,
              {gate_.matrix(), up, x, first, count, inner, first, &adapted_gate, &adapted_up, input.remainders, exact});
    });
    Product down = wiring_.output(down_);
    if (output_gate_)
      down.targets = gated_targets(input);
    Input gated(runtime_, context_.batch, inner);
    if (is_refined)
      gated.remainders = {context_.batch, down_, inner, exact};
    multiply(gated, {down});
  }

private:
  const Target* gated_targets(Input& input) const {
    const Product gate = into_scratch(input, output_gate_);
    multiply(input, {gate});
    Target* targets = runtime_.scratch.take<Target>(rows());
    for (int row = 0; row < rows(); row++)
      targets[row] = {row, wiring_.scale * sigmoid(gate.out[row][0])};
    return targets;
  }

  Wiring wiring_;
  const PackedWeights& gate_;
  const PackedWeights* up_;
  const PackedWeights& down_;
  const PackedWeights* output_gate_;
  tsllm_activation activation_;
};

} // namespace

std::unique_ptr<Block> make_block(Context& c, const tsllm_mlp& m) { return std::make_unique<Mlp>(c, m); }

} // namespace tsllm
