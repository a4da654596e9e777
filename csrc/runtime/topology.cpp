#include "runtime/topology.h"

#include <algorithm>
#include <map>

namespace tsllm {

Topology::Topology(std::vector<Processor> processors, const Cpus& allowed, int threads)
    : processors_(std::move(processors)) {
  std::map<int, int> cores_by_node;
  for (const Cpus& core : cores_of(allowed))
    cores_by_node[processors_[core[0]].node]++;
  const auto is_too_small = [&](const auto& node) { return node.second < threads; };
  if (cores_by_node.size() < 2 || size_t(threads) < cores_by_node.size() ||
      !std::all_of(cores_by_node.begin(), cores_by_node.end(), is_too_small))
    return;
  std::vector<int> cores;
  for (const auto& [node, count] : cores_by_node) {
    spanned_.push_back(node);
    cores.push_back(count);
  }
  shares_ = NodeShares(cores);
}

// None if a CPU is unknown, as one is that came online later.
std::vector<Cpus> Topology::cores_of(const Cpus& cpus) const {
  if (cpus.empty() || size_t(cpus.back()) >= processors_.size())
    return {};
  std::map<int, Cpus> by_core;
  for (const int cpu : cpus)
    by_core[processors_[cpu].core].push_back(cpu);
  std::vector<Cpus> cores;
  for (auto& [core, siblings] : by_core)
    cores.push_back(std::move(siblings));
  return cores;
}

Cpus Topology::cpus_of(int node, const Cpus& allowed) const {
  Cpus cpus;
  for (const int cpu : allowed)
    if (spanned_.empty() || (size_t(cpu) < processors_.size() && processors_[cpu].node == spanned_[node]))
      cpus.push_back(cpu);
  return cpus;
}

// Each thread goes to the node that has the fewest for its cores, so a thread keeps its node when the limit changes.
std::vector<int> Topology::spread(int threads) const {
  std::vector<int> nodes, taken(shares_.size());
  for (int thread = 0; thread < threads; thread++) {
    int best = 0;
    for (int node = 1; node < shares_.size(); node++)
      if (taken[node] * shares_.cores(best) < taken[best] * shares_.cores(node))
        best = node;
    taken[best]++;
    nodes.push_back(best);
  }
  return nodes;
}

// A thread gets all of its core's hardware threads, so that the system can move it aside for another process.
std::optional<Seating> Topology::pin(int threads, const Cpus& allowed) const {
  if (cores_of(allowed).size() != size_t(threads))
    return {};
  std::vector<std::vector<Cpus>> vacant;
  for (int node = 0; node < shares_.size(); node++)
    vacant.push_back(cores_of(cpus_of(node, allowed)));
  Seating seating = {Binding::kCores, {}};
  for (const int node : spread(threads)) {
    if (vacant[node].empty()) // the mask has moved since the nodes were chosen
      return {};
    seating.seats.push_back({node, std::move(vacant[node].back())});
    vacant[node].pop_back();
  }
  return seating;
}

Seating Topology::seat(int threads, const Cpus& allowed, Binding most) const {
  if (most == Binding::kCores)
    if (std::optional<Seating> pinned = pin(threads, allowed))
      return *std::move(pinned);

  std::vector<Cpus> cpus;
  size_t covered = 0;
  bool binds = most != Binding::kNone && shares_.size() > 1 && threads >= shares_.size();
  for (int node = 0; node < shares_.size(); node++) {
    cpus.push_back(cpus_of(node, allowed));
    covered += cpus.back().size();
    binds &= int(cores_of(cpus.back()).size()) == shares_.cores(node);
  }
  binds &= covered == allowed.size();
  Seating seating = {binds ? Binding::kNodes : Binding::kNone, {}};
  for (const int node : spread(threads))
    seating.seats.push_back({node, binds ? cpus[node] : allowed});
  return seating;
}

} // namespace tsllm
