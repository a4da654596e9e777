#pragma once

#include <functional>

#include "runtime/topology.h"

namespace tsllm {

// Keeps a pool's helpers in their seats, while the limit, the mask and the other processes change.
//
// The caller, thread 0, is not ours and is never bound. The system puts it where it likes, and the helper that sat
// there moves to the core that it left. A helper that has to wait for its core shows that the cores are shared. The
// binding is then loosened by a level, and is tightened again only after a quiet second.
//
// Only the pool's caller uses this.
class Placement {
public:
  // `thread_ids` has an entry for each thread. The caller's is not used.
  Placement(std::unique_ptr<System>, std::vector<Processor>, const std::vector<int>& thread_ids, Binding most);

  // Called before each job that is shared, and nearly always free. True if the seating has changed.
  bool update(int active);

  const Seating& seating() const { return seating_; }
  const NodeShares& shares() const { return topology_.shares(); }

  // Calls f(node, part, parts) for every part of each node, on up to `most_parts` new threads that are bound to it.
  void on_each_node(int most_parts, const std::function<void(int, int, int)>& f);

private:
  struct Helper {
    int id;
    Cpus bound; // empty until it is first bound
    std::optional<System::ThreadTimes> times;
  };

  bool review();
  bool make_way_for_caller();
  void reseat();
  void bind_helpers();

  std::unique_ptr<System> system_;
  Cpus allowed_;
  Topology topology_;
  std::vector<Helper> helpers_; // of threads 1 and up
  Binding most_, level_;
  Seating seating_ = {};
  int active_ = 0, caller_cpu_ = -1;
  unsigned jobs_ = 0;
  System::Time next_review_ = {}, quiet_from_ = {};
};

} // namespace tsllm
