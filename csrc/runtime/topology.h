#pragma once

#include "runtime/sweeps.h"
#include "runtime/system.h"

namespace tsllm {

// Hardware threads of one core have the same `core`. Any numbers will do for cores and nodes.
struct Processor {
  int core, node;
};

// How tightly threads are held.
enum class Binding { kNone, kNodes, kCores };

// Where one thread belongs.
struct Seat {
  int node;  // whose panels it reads first
  Cpus cpus; // where it may run
};

struct Seating {
  Binding binding;
  std::vector<Seat> seats; // one for each thread that works
};

// The host's cores and NUMA nodes, and the nodes that a pool spans. The latter stay as they were chosen, since weights
// lie on them.
class Topology {
public:
  // `processors` has an entry for each CPU number. A pool spans the nodes if its threads do not fit on one.
  Topology(std::vector<Processor> processors, const Cpus& allowed, int threads);

  const NodeShares& shares() const { return shares_; }
  Cpus cpus_of(int node, const Cpus& allowed) const;

  // Seats for so many threads, held no more tightly than `most`.
  //
  // Threads are pinned to cores only if there is one for every allowed core, and bound to nodes only if there is one
  // for every node. So pools never have to agree on who takes which: however many there are, none can crowd onto a
  // part of its mask while the rest is idle.
  Seating seat(int threads, const Cpus& allowed, Binding most) const;

private:
  std::vector<Cpus> cores_of(const Cpus&) const;
  std::vector<int> spread(int threads) const;
  std::optional<Seating> pin(int threads, const Cpus& allowed) const;

  std::vector<Processor> processors_;
  std::vector<int> spanned_; // the system's numbers; empty if the pool spans no nodes
  NodeShares shares_;
};

} // namespace tsllm
