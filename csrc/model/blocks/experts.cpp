// Routed experts. The step's tokens are sorted by expert, so that each expert's weights are read once.
#include <utility>

#include "model/blocks/router.h"
#include "weights/matrix.h"

namespace tsllm {
namespace {

class Experts : public Block {
public:
  Experts(Context& c, const tsllm_experts& e)
      : Block(c), wiring_(c, e.wiring), count_(e.gate ? e.gate->count : 0),
        to_latent_(optional_weights(e.to_latent, kAnySize, c.hidden)),
        width_(to_latent_ ? to_latent_->outputs : c.hidden),
        from_latent_(optional_weights(e.from_latent, c.hidden, width_)),
        gate_(required_weights(e.gate, kAnySize, width_, count_)),
        up_(optional_weights(e.up, gate_.outputs, width_, count_)),
        down_(required_weights(e.down, width_, gate_.outputs, count_)), router_(c, e.router, count_),
        activation_(e.activation) {
    require(!to_latent_ == !from_latent_, "latent experts need a projection on either side");
    require((!up_ || up_->input_kind() == gate_.input_kind()) && gate_.input_kind() == down_.input_kind(),
            "an expert's matrices are all quantized, or none is");
  }

  void run() override {
    Input input = wiring_.input(context_);
    const Route* routes = router_.route(input, wiring_.from);
    if (!to_latent_)
      return mix(input, routes, wiring_.output(down_));
    const Product latent = into_scratch(input, to_latent_);
    multiply(input, {latent});
    Input narrowed(runtime_, context_.batch, latent.out);
    mix(narrowed, routes, {&down_, latent.out});
    wiring_.finish(context_, *from_latent_, latent.out);
  }

private:
  // The input is tiled before `sum` is written, so they may be the same rows.
  void mix(Input& input, const Route* routes, const Product& sum) const {
    const Activations x = input.tiled_for(gate_);
    RowGroups groups(kernels_, x);
    const Target* targets = sort_by_expert(routes, sum.scale, groups);
    const Activations inner = take_activations(runtime_, down_, groups.tiled_rows);
    gate(x, groups, targets, inner);
    if (!sum.accumulate)
      each_row([&](int row) { std::fill_n(sum.out[row], down_.panels() * kPanel, 0.0f); });
    add_down(inner, groups, targets, sum.out);
  }

  const Target* sort_by_expert(const Route* routes, float scale, RowGroups& groups) const {
    const int size = rows() * router_.top_k;
    int* next = runtime_.scratch.take<int>(count_);
    std::fill_n(next, count_, 0);
    for (int i = 0; i < size; i++)
      next[routes[i].expert]++;
    for (int expert = 0; expert < count_; expert++)
      groups.add(expert, std::exchange(next[expert], groups.rows));
    Target* targets = runtime_.scratch.take<Target>(size);
    for (int i = 0; i < size; i++)
      targets[next[routes[i].expert]++] = {i / router_.top_k, routes[i].weight * scale};
    return targets;
  }

  // A thread gathers an expert's rows when it comes to that expert, so they are in its own cache.
  void gate(const Activations& x, const RowGroups& groups, const Target* targets, const Activations& inner) const {
    struct alignas(128) Gathered {
      Activations rows;
      int chunk;
    };
    std::vector<Gathered> all_gathered(runtime_.pool.threads());
    for (Gathered& gathered : all_gathered)
      gathered = {take_activations(runtime_, gate_, groups.longest_chunk), -1};
    GatedJob job(runtime_, inner, int(groups.chunks.size()), groups.longest_chunk, activation_);
    runtime_.pool.run_sweeps({{int(groups.chunks.size()), job.tasks_per_chunk}}, [&](int task, int thread) {
      const int index = task / job.tasks_per_chunk;
      const RowGroups::Chunk& chunk = groups.chunks[index];
      Gathered& gathered = all_gathered[thread];
      if (std::exchange(gathered.chunk, index) != index)
        for (int row = 0; row < chunk.rows; row++)
          kernels_.copy_row(gathered.rows, row, x, targets[chunk.first + row].row);
      const Matrix up = up_ ? up_->matrix(chunk.matrix) : Matrix{};
      job.run(task, {gate_.matrix(chunk.matrix), up, gathered.rows, 0, chunk.rows, inner, chunk.first_tiled});
    });
  }

  // A task owns some columns of the output and takes the experts in order. So no two threads add to one
  // number, and a token's sum has the same order in any batch.
  void add_down(const Activations& inner, const RowGroups& groups, const Target* targets, Buffer to) const {
    constexpr int kTasksPerThread = 8;
    const int panels = down_.panels(), each = ceil_div(panels, kTasksPerThread * runtime_.pool.threads());
    const int chunks = int(groups.chunks.size());
    runtime_.pool.run_sweeps({{1, ceil_div(panels, each)}}, [&](int task, int) {
      const int begin = task * each, end = std::min(panels, begin + each);
      for (int index = 0; index < chunks; index++) {
        const RowGroups::Chunk& chunk = groups.chunks[index];
        const Matrix m = down_.matrix(chunk.matrix),
                     following = down_.matrix(groups.chunks[(index + 1) % chunks].matrix);
        const uint8_t* next = following.cells + (index + 1 < chunks ? begin : end) * m.panel_bytes;
        for (int panel = begin; panel < end; panel++)
          kernels_.linear({&m, panel, inner, chunk.first_tiled, chunk.rows, to[0] + panel * kPanel, to.stride, true, 1,
                           targets + chunk.first, panel + 1 == end ? next : nullptr});
      }
    });
  }

  Wiring wiring_;
  int count_;
  const PackedWeights* to_latent_;
  int width_; // of an expert's input and output
  const PackedWeights* from_latent_;
  const PackedWeights& gate_;
  const PackedWeights* up_;
  const PackedWeights& down_;
  Router router_;
  tsllm_activation activation_;
};

} // namespace

std::unique_ptr<Block> make_block(Context& c, const tsllm_experts& e) { return std::make_unique<Experts>(c, e); }

} // namespace tsllm
