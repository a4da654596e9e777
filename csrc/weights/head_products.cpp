#include "weights/head_products.h"

#include "runtime/tasks.h"

namespace tsllm {

HeadProducts::HeadProducts(const HeadMatrices& m, const Batch& batch, int most_rows)
    : matrices_(m), runtime_(m.packed.runtime), batch_(batch),
      is_adapted_(m.packed.largest_rank() && !batch.adapter_tiles.empty()), tiled_(runtime_.pool.threads()) {
  for (Activations& own : tiled_)
    own = take_activations(runtime_, m.packed, most_rows);
  if (is_adapted_) {
    widened_ = Buffer::take(runtime_.scratch, kAdapterRows * runtime_.pool.threads(), m.packed.inputs);
    lowered_ = Buffer::take(runtime_.scratch, kAdapterRows * runtime_.pool.threads(), m.packed.largest_rank());
  }
}

// Where threads outnumber the heads, several share a head's panels, and each tiles its inputs.
void HeadProducts::run(int first_row, int rows, HeadRows in, HeadRows out) const {
  const Kernels& kernels = runtime_.kernels;
  const Matrix matrix = matrices_.packed.matrix();
  const int panels = matrices_.panels(), pieces = std::min(panels, ceil_div(runtime_.pool.threads(), matrices_.heads));
  runtime_.pool.run_sweeps({{1, matrices_.heads * pieces}}, [&](int task, int thread) {
    const int head = task / pieces, piece = task % pieces;
    const int begin = panels * piece / pieces, end = panels * (piece + 1) / pieces;
    for (int row = 0; row < rows; row++)
      kernels.write_row(tiled_[thread], row, in.at(row, head), nullptr, matrices_.packed.inputs, 0);
    for (int panel = begin; panel < end; panel++)
      kernels.linear({&matrix, head * panels + panel, tiled_[thread], 0, rows, out.at(0, head) + panel * kPanel,
                      out.rows.stride, false});
    if (is_adapted_)
      adapt({thread, head, begin, end, first_row, rows, out});
  });
}

void HeadProducts::adapt(const Task& t) const {
  const Kernels& kernels = runtime_.kernels;
  const Activations& input = tiled_[t.thread];
  for (const AdapterTile& tile : batch_.adapter_tiles) {
    const tsllm_adapter* whole = matrices_.packed.adapter(tile.adapter);
    if (!whole)
      continue;
    tsllm_adapter own = *whole;
    if (matrices_.transposed)
      own.down = (const uint8_t*)own.down + size_t(t.head) * own.rank * input.blocks * value_bytes(own.format);
    AdapterTask down = {&own, 0, {}, {}, {}, own.up}, up = down;
    for (int r = 0; r < tile.count; r++)
      if (const int row = tile.rows[r] - t.first_row; row >= 0 && row < t.rows) {
        const int i = down.rows++, place = t.thread * kAdapterRows + i;
        kernels.read_row(input, row, widened_[place]);
        down.in[i] = widened_[place];
        up.in[i] = down.out[i] = lowered_[place];
        up.out[i] = t.out.at(row, t.head) + t.begin * kPanel;
        up.scales[i] = 1;
      }
    if (!(up.rows = down.rows))
      continue;
    kernels.adapter_down(down, input.blocks);
    for (int panel = t.begin; panel < t.end; panel++) {
      kernels.adapter_up(up, matrices_.transposed ? panel : t.head * matrices_.panels() + panel);
      for (int i = 0; i < up.rows; i++)
        up.out[i] += kPanel;
    }
  }
}

} // namespace tsllm
