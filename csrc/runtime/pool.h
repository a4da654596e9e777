#pragma once

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <thread>
#include <vector>

namespace tsllm {

// A team of threads, the caller among them.
//
// Each thread starts with a run of consecutive tasks, so that it reads memory in order, and then takes
// from the far end of the others' runs, which a bit for each shows to have tasks left. A job ends when its tasks are
// done, not when every thread has turned up, so a thread that has lost its core delays at most the one task that it
// holds.
class Pool {
public:
  explicit Pool(int threads);
  ~Pool();

  // Callers divide their work and size their buffers by this, whatever the limit is.
  int threads() const { return int(runs_.size()); }

  // From the next job on, only the first `count` threads work, and the others sleep. Any thread may call it.
  void limit_threads(int count);

  // Has the next jobs, up to `size` of them, note their numbers of tasks in `counts`.
  void count_tasks(int32_t* counts, int size) {
    next_count_ = counts;
    counts_left_ = counts ? size : 0;
  }

  // Calls f(task, thread) for every task below `tasks`. f must not throw.
  template <class F> void run(int tasks, const F& f) {
    if (counts_left_ > 0) {
      *next_count_++ = tasks;
      counts_left_--;
    }
    const int team = std::min(tasks, active_.load(std::memory_order_relaxed)); // so that no run is empty
    if (team <= 1) {
      for (int task = 0; task < tasks; task++)
        f(task, 0);
    } else {
      share(tasks, team, &f, [](const void* closure, int task, int thread) { (*(const F*)closure)(task, thread); });
    }
  }

private:
  using Call = void (*)(const void* closure, int task, int thread);

  struct alignas(128) Run {
    std::atomic<uint64_t> bounds{0}; // the next task in the low half, the end in the high half
  };
  struct alignas(128) OpenRuns {
    std::atomic<uint64_t> bits{0};
  };

  // Spins for a moment, then sleeps.
  class Gate {
  public:
    template <class Ready> void wait(Ready ready);
    void wake();

  private:
    alignas(128) std::atomic<int> sleepers_{0};
    std::mutex mutex_;
    std::condition_variable changed_;
  };

  void share(int tasks, int team, const void* closure, Call call);
  void work(int thread);
  int take_from(int run, int thread);
  void serve(int thread);
  void stop();

  int32_t* next_count_ = nullptr;
  int counts_left_ = 0;
  std::atomic<int> active_;
  std::vector<Run> runs_;
  std::vector<OpenRuns> open_;
  std::vector<std::thread> helpers_;
  alignas(128) std::atomic<uint64_t> jobs_{0};
  const void* closure_ = nullptr;
  Call call_ = nullptr;
  std::atomic<bool> stopping_{false};
  alignas(128) std::atomic<int> unfinished_{0};
  Gate started_, finished_;
  Gate resumed_; // where threads beyond the limit sleep, so that no job wakes them
};

} // namespace tsllm
