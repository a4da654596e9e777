// The part of the pool's test that seats threads and weights on hosts that exist only here.
#pragma once

#include <cstdio>
#include <cstdlib>
#include <map>
#include <numeric>
#include <set>

#include "runtime/node_memory.h"
#include "runtime/pool.h"

#define EXPECT(condition)                                                                                              \
  if (!(condition))                                                                                                    \
  std::printf("%s:%d: not so: %s\n", __FILE__, __LINE__, #condition), std::fflush(stdout), std::_Exit(1)

namespace tsllm {

using namespace std::chrono_literals;

inline Cpus range(int begin, int end) {
  Cpus cpus(end - begin);
  std::iota(cpus.begin(), cpus.end(), begin);
  return cpus;
}

// Numbered as Linux does: every core's first hardware thread, and then every core's second.
inline std::vector<Processor> host(int nodes, int cores_per_node, int siblings) {
  std::vector<Processor> all;
  for (int cpu = 0, cores = nodes * cores_per_node; cpu < cores * siblings; cpu++)
    all.push_back({cpu % cores, cpu % cores / cores_per_node});
  return all;
}

struct FakeSystem : System {
  explicit FakeSystem(Cpus mask) : mask(std::move(mask)) {}

  Cpus allowed() const override { return mask; }
  int current_cpu() const override { return caller; }
  Time now() const override { return clock; }
  std::optional<ThreadTimes> times(int id) const override {
    return has_times ? std::optional(ThreadTimes{clock, waited.count(id) ? waited.at(id) : Time{}}) : std::nullopt;
  }
  bool bind(int id, const Cpus& cpus) override {
    std::lock_guard<std::mutex> lock(mutex);
    calls++;
    if (!refuses)
      bound[id] = cpus;
    return !refuses;
  }

  Cpus mask;
  int caller = 0, calls = 0;
  Time clock = 1h;
  std::map<int, Time> waited;
  std::map<int, Cpus> bound;
  bool has_times = true, refuses = false;
  std::mutex mutex;
};

// A placement whose helpers' ids are their numbers.
struct Worker {
  Worker(std::vector<Processor> host, Cpus mask, int threads, Binding most = Binding::kCores)
      : system(*new FakeSystem(std::move(mask))), active(threads),
        placement(std::unique_ptr<System>(&system), std::move(host), range(0, threads), most) {}

  Binding after(System::Time time) {
    for (const System::Time end = system.clock + time; system.clock < end; system.clock += 1ms)
      placement.update(active);
    EXPECT(!system.bound.count(0));
    return placement.seating().binding;
  }
  // How many of the working helpers have each mask.
  std::map<Cpus, int> masks() const {
    std::map<Cpus, int> counts;
    for (int thread = 1; thread < active; thread++)
      counts[system.bound.count(thread) ? system.bound.at(thread) : system.mask]++;
    return counts;
  }

  FakeSystem& system;
  int active;
  Placement placement;
};

using Masks = std::map<Cpus, int>;

inline void pins_each_helper_to_a_core_that_the_caller_is_not_on() {
  Worker worker(host(1, 4, 2), range(0, 8), 4);
  for (const int cpu : {0, 5, 2, 6, 3, 0}) {
    worker.system.caller = cpu;
    EXPECT(worker.after(300ms) == Binding::kCores);
    Masks expected = {{{0, 4}, 1}, {{1, 5}, 1}, {{2, 6}, 1}, {{3, 7}, 1}};
    expected.erase({cpu % 4, cpu % 4 + 4});
    EXPECT(worker.masks() == expected);
  }
  const int calls = worker.system.calls;
  worker.after(3s);
  EXPECT(worker.system.calls == calls);
}

// Fewer threads than cores are what a CPU quota, a replica and the gateway's limit all lead to.
inline void pins_nothing_where_two_workers_could_pick_the_same_cores() {
  for (const int threads : {2, 7, 9, 16}) {
    Worker worker(host(1, 8, 2), range(0, 16), threads);
    EXPECT(worker.after(2s) == Binding::kNone && worker.system.calls == 0);
  }
  Worker worker(host(1, 8, 1), range(0, 8), 8);
  EXPECT(worker.after(300ms) == Binding::kCores);
  worker.active = 4;
  EXPECT(worker.after(1ms) == Binding::kNone);
  for (const auto& [id, cpus] : worker.system.bound)
    EXPECT(cpus == range(0, 8));
  worker.active = 8;
  EXPECT(worker.after(1ms) == Binding::kCores && worker.masks().size() == 7);
}

inline void lets_go_while_a_helper_waits_for_its_core() {
  Worker worker(host(2, 2, 1), range(0, 4), 4);
  EXPECT(worker.after(300ms) == Binding::kCores);
  worker.system.waited[2] += 3ms; // as when a request is parsed
  EXPECT(worker.after(100ms) == Binding::kCores);
  worker.system.waited[2] += 30ms;
  EXPECT(worker.after(100ms) == Binding::kNodes && worker.masks() == (Masks{{{0, 1}, 1}, {{2, 3}, 2}}));
  for (int turn = 0; turn < 30; turn++) {
    worker.system.waited[3] += 30ms;
    EXPECT(worker.after(100ms) == Binding::kNone && worker.masks() == (Masks{{range(0, 4), 3}}));
  }
  EXPECT(worker.after(700ms) == Binding::kNone && worker.after(500ms) == Binding::kCores);

  Worker large(host(2, 8, 1), range(0, 16), 16);
  large.after(300ms);
  for (int turn = 0; turn < 30; turn++) {
    large.system.waited[3] += 30ms;
    EXPECT(large.after(100ms) == Binding::kNodes);
  }
}

inline void follows_the_mask() {
  Worker worker(host(1, 8, 1), range(0, 3), 3);
  EXPECT(worker.after(300ms) == Binding::kCores);
  worker.system.mask = range(0, 8);
  EXPECT(worker.after(100ms) == Binding::kNone && worker.masks() == (Masks{{range(0, 8), 2}}));
  worker.system.mask = range(4, 7);
  worker.system.caller = 5;
  EXPECT(worker.after(100ms) == Binding::kCores && worker.masks() == (Masks{{{4}, 1}, {{6}, 1}}));
  worker.system.mask = range(6, 9); // with a processor that has come online since
  EXPECT(worker.after(100ms) == Binding::kNone && worker.masks() == (Masks{{range(6, 9), 2}}));

  Worker spanning(host(2, 4, 1), range(0, 8), 8);
  EXPECT(spanning.after(300ms) == Binding::kCores);
  spanning.system.mask = range(0, 5);
  EXPECT(spanning.after(100ms) == Binding::kNone && spanning.masks() == (Masks{{range(0, 5), 7}}));
}

inline void pins_only_where_it_may_and_can_watch() {
  Worker forbidden(host(1, 4, 1), range(0, 4), 4, Binding::kNodes), blind(host(1, 4, 1), range(0, 4), 4);
  blind.system.has_times = false;
  for (Worker* worker : {&forbidden, &blind})
    EXPECT(worker->after(2s) == Binding::kNone && worker->system.calls == 0);
  Worker refused(host(1, 4, 1), range(0, 4), 4);
  refused.system.refuses = true;
  refused.after(3s);
  EXPECT(refused.system.calls == 3);
}

inline void spans_the_nodes_if_the_threads_do_not_fit_on_one() {
  EXPECT(Topology(host(2, 8, 2), range(0, 32), 8).shares().size() == 1);
  EXPECT(Topology(host(2, 8, 1), range(8, 16), 12).shares().size() == 1);

  Worker worker(host(4, 8, 1), range(4, 24), 10); // half of node 0, and nodes 1 and 2
  worker.system.caller = 9;
  const NodeShares& shares = worker.placement.shares();
  EXPECT(shares.size() == 3 && shares.part(0, 100) == 20 && shares.part(1, 100) == 40 && shares.part(2, 100) == 40);
  EXPECT(worker.after(2s) == Binding::kNodes && worker.placement.seating().seats[0].node == 1);
  EXPECT(worker.masks() == (Masks{{range(4, 8), 2}, {range(8, 16), 3}, {range(16, 24), 4}}));
  worker.active = 2;
  EXPECT(worker.after(1ms) == Binding::kNone);
}

// The task that reads a panel is one of the node whose thread touched it first.
inline void puts_each_experts_panels_where_their_tasks_go() {
  constexpr int kExperts = 5, kPanels = 13, kPages = 3;
  Worker worker(host(3, 4, 1), range(2, 12), 10);
  const NodeShares& shares = worker.placement.shares();
  std::vector<int> first_cpus(kExperts * kPanels * kPages, -1);
  worker.placement.on_each_node(3, [&](int node, int part, int parts) {
    std::lock_guard<std::mutex> lock(worker.system.mutex);
    touch_panels(shares, node, part, parts, kExperts, kPanels, kPages * 4096,
                 [&](size_t offset) { first_cpus.at(offset / 4096) = worker.system.bound.at(own_thread_id())[0]; });
  });
  const Sweeps sweeps = {kExperts, kPanels};
  int pages = 0;
  for (int node = 0; node < 3; node++)
    for (int index = 0; index < shares.tasks(node, &sweeps, 1); index++)
      for (int page = 0; page < kPages; page++, pages++)
        EXPECT(first_cpus[shares.task(node, index, &sweeps) * kPages + page] == std::max(2, 4 * node));
  EXPECT(pages == int(first_cpus.size()));
}

// Every helper is held up in its first task, so the caller must steal all the rest.
inline void starts_and_steals_on_the_own_node_first(int nodes, int cores) {
  const int threads = nodes * cores, lengths[] = {threads, 2 * threads}; // two chunks of the first, one of the second
  auto owned = std::make_unique<FakeSystem>(range(0, threads));
  FakeSystem& system = *owned;
  system.caller = threads - 1;
  Pool pool(threads);
  pool.place(host(nodes, cores, 1), Binding::kCores, std::move(owned));
  const auto node_of = [&](int task) {
    return task < 2 * threads ? task % threads / cores : (task - 2 * threads) / (2 * cores);
  };

  std::mutex mutex;
  std::condition_variable changed;
  std::vector<int> callers;
  int arrived = 0;
  const size_t rest = 4 * threads - (threads - 1);
  pool.run_sweeps({{2, lengths[0]}, {1, lengths[1]}}, [&](int task, int thread) {
    std::unique_lock<std::mutex> lock(mutex);
    if (thread == 0) {
      changed.wait(lock, [&] { return arrived == threads - 1; });
      callers.push_back(node_of(task));
      if (callers.size() == rest)
        changed.notify_all();
      return;
    }
    EXPECT(system.bound.at(own_thread_id())[0] / cores == node_of(task));
    if (++arrived == threads - 1)
      changed.notify_all();
    changed.wait(lock, [&] { return callers.size() == rest; });
  });
  const auto is_home = [&](int node) { return node == nodes - 1; };
  EXPECT(std::is_partitioned(callers.begin(), callers.end(), is_home));
  EXPECT(std::count_if(callers.begin(), callers.end(), is_home) == 3 * cores + 1);
}

inline void check_placement() {
  pins_each_helper_to_a_core_that_the_caller_is_not_on();
  pins_nothing_where_two_workers_could_pick_the_same_cores();
  lets_go_while_a_helper_waits_for_its_core();
  follows_the_mask();
  pins_only_where_it_may_and_can_watch();
  spans_the_nodes_if_the_threads_do_not_fit_on_one();
  puts_each_experts_panels_where_their_tasks_go();
  starts_and_steals_on_the_own_node_first(2, 2);
  starts_and_steals_on_the_own_node_first(3, 24);
}

} // namespace tsllm
