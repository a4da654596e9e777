// Puts weights on the NUMA nodes whose threads will read them.
#pragma once

#include "runtime/memory.h"
#include "runtime/placement.h"

namespace tsllm {

// Calls touch(offset) within every page that lies in the node's panels of `count` matrices, or in one part of those.
template <class Touch>
void touch_panels(const NodeShares& shares, int node, int part, int parts, int count, int panels, size_t panel_bytes,
                  const Touch& touch) {
  constexpr size_t kPage = 4096; // or larger
  const int64_t own = shares.part(node, panels), total = count * own;
  for (int64_t index = total * part / parts; index < total * (part + 1) / parts; index++) {
    const size_t first = (index / own * panels + shares.begin(node, panels) + index % own) * panel_bytes;
    for (size_t at = 0; at < panel_bytes; at += kPage)
      touch(first + at);
  }
}

// Zeroed memory for `count` matrices. `spanning` is null if the pool spans no nodes.
//
// Linux takes a page from the node of the thread that first writes to it. Unlike mbind, that is allowed in every
// container, needs no mapping for each share of each expert, and leaves a policy from numactl in force.
inline std::shared_ptr<uint8_t> take_panels(Arena& arena, Placement* spanning, int count, int panels,
                                            size_t panel_bytes) {
  const size_t matrix_bytes = panels * panel_bytes;
  if (!spanning)
    return arena.take(count * matrix_bytes);
  const NodeShares& shares = spanning->shares();
  // A huge page lies on one node, so a share must be several of them.
  const bool may_be_huge = matrix_bytes / shares.size() >= 4 * Pages::kHugePage;
  const std::shared_ptr<uint8_t> memory = arena.take(count * matrix_bytes, may_be_huge);
  constexpr size_t kBytesPerThread = 1 << 20;
  const int threads = int(std::clamp<size_t>(count * matrix_bytes / shares.size() / kBytesPerThread, 1, 16));
  volatile uint8_t* bytes = memory.get();
  spanning->on_each_node(threads, [&](int node, int part, int parts) {
    touch_panels(shares, node, part, parts, count, panels, panel_bytes, [&](size_t offset) { bytes[offset] = 0; });
  });
  return memory;
}

} // namespace tsllm
