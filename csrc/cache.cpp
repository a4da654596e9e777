#include "cache.h"

#include "tasks.h"

namespace tsllm {

Cache::Cache(Runtime runtime, const tsllm_config& c) : runtime_(runtime), config_(c), attention_(runtime, c) {}

void Cache::attend(const tsllm_step& step, const tsllm_attention& a) {
  const tsllm_config& c = config_;
  require(a.layer >= 0 && a.layer < c.layers, "no such layer");
  require(a.window >= 0 && a.softcap >= 0, "a window or a soft cap cannot be negative");
  step_.read(step, c.kv_blocks);
  const int rows = int(step_.slots.size());
  const size_t width = size_t(c.heads) * c.head_dim;
  if (queries_.size() < rows * width)
    queries_.resize(rows * width);

  for_each_row(runtime_.pool, rows, [&](int row) {
    const auto at = [row](const tsllm_heads& x, int head) {
      return x.data + row * x.token_stride + head * x.head_stride;
    };
    for (int head = 0; head < c.heads; head++)
      std::transform(at(a.queries, head), at(a.queries, head) + c.head_dim, &queries_[row * width + head * c.head_dim],
                     [scale = a.scale](float q) { return q * scale; });
    const Slot& slot = step_.slots[row];
    for (int head = 0; a.keys.data && head < c.kv_heads; head++)
      runtime_.kernels.write_kv(attention_.head(a.layer, head), slot.block, slot.position % kKvBlock, at(a.keys, head),
                                at(a.values, head), c.head_dim);
  });
  attention_.run(a.layer, {a.window, a.softcap, a.sinks}, step_.sequences, queries_.data(), width, a.out, width);
}

} // namespace tsllm
