// The thread pool's test as a program of its own, so that it is quick to build under ThreadSanitizer.
#include <chrono>
#include <cstdio>

#include "runtime/pool.h"

using namespace tsllm;

// The counts are plain memory, so any access that the pool does not order is a race.
static bool runs_each_task_once(int threads, int jobs) {
  Pool pool(threads);
  std::vector<int> calls, by_thread(threads);
  for (int job = 0; job < jobs; job++) {
    calls.assign(job % 7 ? job % 23 : job % 300, job);
    pool.run(int(calls.size()), [&](int task, int thread) {
      calls[task]++;
      by_thread[thread]++;
      if (job % 50 == 0)
        std::this_thread::yield(); // lets the others in, on a host with few cores
    });
    if (calls != std::vector<int>(calls.size(), job + 1))
      return false;
    if (job % 200 == 0) // long enough for the helpers to fall asleep
      std::this_thread::sleep_for(std::chrono::milliseconds(2));
  }
  return true;
}

int main() {
  for (const int threads : {1, 2, 3, 8, 70})
    if (!runs_each_task_once(threads, threads < 10 ? 4000 : 400)) {
      std::printf("with %d threads, a task ran twice or never\n", threads);
      return 1;
    }
  std::printf("pool ok\n");
}
