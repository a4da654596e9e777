#include "weights/adapters.h"

namespace tsllm {

Adaptation::Adaptation(const Batch& batch, const PackedWeights* packed, const Activations& input) {
  if (!packed || !packed->largest_rank() || batch.adapter_tiles.empty())
    return;
  tiles_ = &batch.adapter_tiles;
  packed_ = packed;
  input_ = input;
  const size_t rank = round_up(packed->largest_rank(), kLine / sizeof(float));
  lowered_ = {packed->runtime.scratch.take<float>(batch.size() * rank), rank};
}

void Adaptation::lower(std::initializer_list<const Adaptation*> all) {
  const auto found = std::find_if(all.begin(), all.end(), [](const Adaptation* each) { return each->packed_; });
  if (found == all.end())
    return;
  const Runtime runtime = (*found)->packed_->runtime;
  const std::vector<AdapterTile>& tiles = *(*found)->tiles_;
  const int blocks = (*found)->input_.blocks;
  const Buffer widened = Buffer::take(runtime.scratch, kAdapterRows * runtime.pool.threads(), blocks * kBlock);
  // The weights that a thread is likely to need after those of a tile and a product.
  const auto following = [&](size_t index, const Adaptation* const* product) -> const void* {
    for (product++; index < tiles.size(); index++, product = all.begin())
      for (; product != all.end(); product++)
        if (const tsllm_adapter* next = (*product)->adapter_of(tiles[index]))
          return next->down;
    return nullptr;
  };
  runtime.pool.run(int(tiles.size()), [&](int index, int thread) {
    const AdapterTile& tile = tiles[index];
    const void* held = nullptr; // the activations that this thread has widened
    for (const Adaptation* const& each : all) {
      AdapterTask task = {each->adapter_of(tile), tile.count, {}, {}, {}, nullptr};
      if (!task.adapter)
        continue;
      const void* next = following(index, &each);
      task.next = next ? next : task.adapter->up;
      for (int r = 0; r < tile.count; r++) {
        float* x = widened[thread * kAdapterRows + r];
        if (held != each->input_.data)
          runtime.kernels.read_row(each->input_, tile.rows[r], x);
        task.in[r] = x;
        task.out[r] = each->lowered_[tile.rows[r]];
      }
      held = each->input_.data;
      runtime.kernels.adapter_down(task, blocks);
    }
  });
}

void Adaptation::add_to(const LinearTask& done) const {
  if (!packed_)
    return;
  AdapterTask task = {};
  for (const AdapterTile& tile : *tiles_) {
    task.adapter = adapter_of(tile);
    task.rows = 0;
    for (int r = 0; task.adapter && r < tile.count; r++)
      if (const int row = tile.rows[r] - done.first_row; row >= 0 && row < done.rows) {
        const Target target = done.targets ? done.targets[row] : Target{row, done.scale};
        task.in[task.rows] = lowered_[tile.rows[r]];
        task.out[task.rows] = done.out + target.row * done.out_stride;
        task.scales[task.rows++] = target.scale;
      }
    if (task.rows)
      packed_->runtime.kernels.adapter_up(task, done.panel);
  }
}

} // namespace tsllm
