#pragma once

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <initializer_list>
#include <mutex>
#include <thread>
#include <vector>

#include "runtime/placement.h"

namespace tsllm {

// A team of threads, the caller among them.
//
// Each thread starts with a run of consecutive tasks, so that it reads memory in order, and then takes from the far
// end of the others' runs, first on its own NUMA node. A job ends when its tasks are done, not when every thread has
// turned up, so a thread that has lost its core delays only the tasks that it holds.
class Pool {
public:
  static constexpr int kMostThreads = 1024;

  explicit Pool(int threads);
  ~Pool();

  // Callers divide their work and size their buffers by this, whatever the limit is.
  int threads() const { return int(runs_.size()); }

  // From the next job on, only the first `count` threads work, and the others sleep. Any thread may call it.
  void limit_threads(int count);

  // Tells the pool of the host's processors. Until then it binds no thread and spans no nodes. It is called once,
  // before the first job.
  void place(std::vector<Processor>, Binding most, std::unique_ptr<System> = real_system());
  // Null unless the pool spans several nodes.
  Placement* spanning() const { return nodes_ > 1 ? placement_.get() : nullptr; }

  // Has the next jobs, up to `size` of them, note their numbers of tasks in `counts`.
  void count_tasks(int32_t* counts, int size) {
    next_count_ = counts;
    counts_left_ = counts ? size : 0;
  }

  // Calls f(task, thread) for every task below `tasks`. f must not throw.
  template <class F> void run(int tasks, const F& f) { start(tasks, false, f); }

  // The same for the tasks of these sweeps, end to end. Each goes first to the threads of the node that holds its
  // panels.
  template <class F> void run_sweeps(std::initializer_list<Sweeps> sweeps, const F& f) {
    run_sweeps(sweeps.begin(), sweeps.size(), f);
  }
  template <class F> void run_sweeps(const Sweeps* sweeps, size_t size, const F& f) {
    int tasks = 0;
    for (size_t i = 0; i < size; i++)
      tasks += sweeps[i].count * sweeps[i].length;
    const int active = active_.load(std::memory_order_relaxed);
    if (nodes_ == 1 || active < nodes_ || tasks <= 1)
      return start(tasks, true, f);
    count(tasks);
    const NodeShares& shares = placement_->shares();
    const auto on_node = [&](int node, int index, int thread) { f(shares.task(node, index, sweeps), thread); };
    const Call call = [](const void* closure, int node, int begin, int end, int thread) {
      for (int index = begin; index < end; index++)
        (*(decltype(&on_node))closure)(node, index, thread);
    };
    share(tasks, active, {&on_node, call, true}, sweeps, size);
  }

private:
  using Call = void (*)(const void* closure, int node, int begin, int end, int thread);

  struct Job {
    const void* closure;
    Call call;
    bool is_even; // its tasks are much alike, so that a thread may take several at once
  };

  // A helper watches only its own run, so starting it moves one cache line.
  struct alignas(128) Run {
    std::atomic<uint64_t> bounds{0}; // the next task in the low half, the end in the high half
    std::atomic<uint64_t> job_number{0};
    std::atomic<int> node{0};
    std::atomic<bool> is_even{false};
    const void* closure = nullptr;
    Call call = nullptr;
  };
  // A bit for each of 64 runs, set if it is this node's and has tasks left.
  struct alignas(128) OpenRuns {
    std::atomic<uint64_t> bits{0};
  };

  // Where threads sleep until something is true.
  class Gate {
  public:
    template <class Ready> void sleep_until(Ready ready);
    void wake();

  private:
    alignas(128) std::atomic<int> sleepers_{0};
    std::mutex mutex_;
    std::condition_variable changed_;
  };

  template <class F> void start(int tasks, bool is_even, const F& f) {
    count(tasks);
    const int active = active_.load(std::memory_order_relaxed);
    const Call call = [](const void* closure, int, int begin, int end, int thread) {
      for (int task = begin; task < end; task++)
        (*(const F*)closure)(task, thread);
    };
    if (std::min(tasks, active) <= 1)
      call(&f, 0, 0, tasks, 0);
    else
      share(tasks, active, {&f, call, is_even}, nullptr, 0);
  }

  void count(int tasks) {
    if (counts_left_ > 0) {
      *next_count_++ = tasks;
      counts_left_--;
    }
  }

  void share(int tasks, int active, const Job&, const Sweeps*, size_t size);
  void form_teams(int active);
  int take_from(int run, int thread);
  int steal(int thread);
  void report(int done);
  void serve(int thread);
  void stop();

  // What the helpers read, and is seldom written.
  std::vector<Run> runs_;
  std::vector<OpenRuns> open_; // [node][word]; empty if the runs are so few that a thief looks at each
  int words_;
  std::atomic<int> nodes_{1}, active_;
  std::atomic<bool> stopping_{false};

  // The caller's own.
  alignas(128) int32_t* next_count_ = nullptr;
  int counts_left_ = 0;
  std::unique_ptr<Placement> placement_;
  std::vector<std::vector<int>> teams_; // the threads that work, by node
  std::vector<uint64_t> dealt_;         // the bounds of the runs, before they are published
  int teamed_ = 0;                      // the threads in teams_
  uint64_t left_to_helpers_ = 0;        // the tasks of all jobs so far
  std::vector<std::thread> helpers_;
  std::vector<std::atomic<int>> thread_ids_;

  alignas(128) std::atomic<uint64_t> jobs_{0};
  alignas(128) std::atomic<uint64_t> done_by_helpers_{0};
  std::atomic<uint64_t> awaited_{0}; // the value of the former for which the caller sleeps
  Gate started_, finished_;
  Gate resumed_; // where threads beyond the limit sleep, so that no job wakes them
};

} // namespace tsllm
