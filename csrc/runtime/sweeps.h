// How weights, and the tasks that read them, are divided among NUMA nodes.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace tsllm {

// `count` times `length` consecutive tasks. Each `length` of them go through a matrix's panels once, in order.
struct Sweeps {
  int count, length;
};

// The nodes that a model spans, numbered from 0. Each holds consecutive panels of every matrix, in proportion to its
// cores. So every product keeps all nodes busy, whichever experts a token picks.
class NodeShares {
public:
  NodeShares() = default;
  explicit NodeShares(const std::vector<int>& cores) : starts_{0} {
    for (const int count : cores)
      starts_.push_back(starts_.back() + count);
  }

  int size() const { return int(starts_.size()) - 1; }
  int cores(int node) const { return starts_[node + 1] - starts_[node]; }

  // Where the node's part of so many panels begins. It ends where the next node's begins.
  int begin(int node, int panels) const { return int(int64_t(panels) * starts_[node] / starts_.back()); }
  int part(int node, int panels) const { return begin(node + 1, panels) - begin(node, panels); }

  // How many of a job's tasks read the node's panels.
  int tasks(int node, const Sweeps* sweeps, size_t size) const {
    int total = 0;
    for (size_t i = 0; i < size; i++)
      total += sweeps[i].count * part(node, sweeps[i].length);
    return total;
  }

  // Which of the job's tasks is the node's task number `index`.
  int task(int node, int index, const Sweeps* sweeps) const {
    for (int first = 0;; first += sweeps->count * sweeps->length, sweeps++) {
      const int own = part(node, sweeps->length);
      if (index < sweeps->count * own)
        return first + index / own * sweeps->length + begin(node, sweeps->length) + index % own;
      index -= sweeps->count * own;
    }
  }

private:
  std::vector<int> starts_ = {0, 1};
};

} // namespace tsllm
