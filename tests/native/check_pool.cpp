// The thread pool's test as a program of its own, so that it is quick to build under ThreadSanitizer.
#include <chrono>
#include <cstdio>
#include <set>

#include "check_placement.h"
#include "runtime/pool.h"

using namespace tsllm;

// The counts are plain memory, so any access that the pool does not order is a race.
static bool runs_each_task_once(Pool& pool, int jobs) {
  std::vector<int> calls, by_thread(pool.threads());
  for (int job = 0; job < jobs; job++) {
    calls.assign(job % 7 ? job % 23 : job % 300, job);
    const auto count = [&](int task, int thread) {
      calls[task]++;
      by_thread[thread]++;
      if (job % 50 == 0)
        std::this_thread::yield(); // lets the others in, on a host with few cores
    };
    if (const int tasks = int(calls.size()); job % 2)
      pool.run(tasks, count);
    else
      pool.run_sweeps({{3, tasks / 5}, {0, 4}, {1, tasks - tasks / 5 * 3}}, count);
    if (calls != std::vector<int>(calls.size(), job + 1))
      return false;
    if (job % 200 == 0) // long enough for the helpers to fall asleep
      std::this_thread::sleep_for(std::chrono::milliseconds(2));
  }
  return true;
}

// Another thread changes the limit all the while, as the gateway's messages do.
static bool runs_each_task_once_under_limits(int threads, int nodes, int jobs) {
  Pool pool(threads);
  if (nodes > 1)
    pool.place(host(nodes, threads / nodes, 1), Binding::kCores,
               std::make_unique<FakeSystem>(range(0, threads / nodes * nodes)));
  std::atomic<bool> done{false};
  std::thread limiter([&] {
    for (int turn = 0; !done; turn++) {
      pool.limit_threads(turn * 7 % (threads + 2));
      std::this_thread::sleep_for(std::chrono::microseconds(turn % 5 * 100));
    }
  });
  const bool is_right = runs_each_task_once(pool, jobs);
  done = true;
  limiter.join();
  pool.limit_threads(1); // so that the pool ends with threads that sleep beyond the limit
  return is_right;
}

// Runs a job whose tasks wait until `expected` threads have each taken one, and returns the threads that did.
static std::set<int> threads_at_work(Pool& pool, size_t expected) {
  std::mutex mutex;
  std::condition_variable arrived;
  std::set<int> seen;
  pool.run(4 * pool.threads(), [&](int, int thread) {
    std::unique_lock<std::mutex> lock(mutex);
    seen.insert(thread);
    arrived.notify_all();
    arrived.wait(lock, [&] { return seen.size() >= expected; });
    lock.unlock();
    std::this_thread::sleep_for(std::chrono::microseconds(200)); // a thread beyond the limit would have time to join
  });
  return seen;
}

static bool keeps_to_each_limit() {
  Pool pool(6);
  for (const int limit : {2, 6, 1, 3, 5, 2}) {
    pool.limit_threads(limit);
    // A thread that was still looking for tasks of the last job may take part in the next.
    std::set<int> seen;
    for (int job = 0; job < 100 && (seen.empty() || *seen.rbegin() >= limit); job++)
      seen = threads_at_work(pool, limit);
    if (int(seen.size()) != limit || *seen.rbegin() != limit - 1)
      return false;
  }
  return true;
}

int main() {
  for (const int threads : {1, 2, 3, 8, 70})
    if (Pool pool(threads);
        !runs_each_task_once(pool, threads < 10 ? 4000 : 400) ||
        !runs_each_task_once_under_limits(threads, 1, threads < 10 ? 2000 : 200) ||
        !runs_each_task_once_under_limits(threads, std::min(threads, 3), threads < 10 ? 1000 : 100)) {
      std::printf("with %d threads, a task ran twice or never\n", threads);
      return 1;
    }
  if (!keeps_to_each_limit()) {
    std::printf("a thread beyond the limit worked\n");
    return 1;
  }
  check_placement();
  std::printf("pool ok\n");
}
