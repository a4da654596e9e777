#include "runtime/system.h"

#ifdef __linux__
#include <pthread.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

#include <cstdio>
#include <future>
#include <thread>

namespace tsllm {

#ifdef __linux__
namespace {

class Linux : public System {
public:
  Linux() : witness_([ended = ending_.get_future()] { ended.wait(); }) {
    pthread_setname_np(witness_.native_handle(), "tsllm-mask");
  }
  ~Linux() override {
    ending_.set_value();
    witness_.join();
  }

  Cpus allowed() const override {
    Cpus cpus;
    Mask mask = {};
    if (is_forked() || pthread_getaffinity_np(witness_.native_handle(), sizeof mask, mask) != 0)
      return cpus;
    for (int cpu = 0, left = CPU_COUNT_S(sizeof mask, mask); left; cpu++)
      if (CPU_ISSET_S(cpu, sizeof mask, mask))
        cpus.push_back(cpu), left--;
    return cpus;
  }

  int current_cpu() const override { return sched_getcpu(); }
  Time now() const override { return std::chrono::steady_clock::now().time_since_epoch(); }

  std::optional<ThreadTimes> times(int thread_id) const override {
    char path[64];
    std::snprintf(path, sizeof path, "/proc/self/task/%d/schedstat", thread_id);
    std::FILE* file = std::fopen(path, "re");
    if (!file)
      return {};
    long long running = 0, waiting = 0, turns = 0;
    const bool is_counted = std::fscanf(file, "%lld %lld %lld", &running, &waiting, &turns) == 3 && turns > 0;
    std::fclose(file);
    return is_counted ? std::optional(ThreadTimes{Time(running), Time(waiting)}) : std::nullopt;
  }

  bool bind(int thread_id, const Cpus& cpus) override {
    Mask mask = {};
    for (const int cpu : cpus)
      CPU_SET_S(cpu, sizeof mask, mask);
    return !is_forked() && sched_setaffinity(thread_id, sizeof mask, mask) == 0;
  }

private:
  using Mask = cpu_set_t[8192 / CPU_SETSIZE]; // the most processors that Linux can be built for

  // The threads are then the parent's.
  bool is_forked() const { return getpid() != process_; }

  const pid_t process_ = getpid();
  std::promise<void> ending_;
  // It only sleeps, and is never bound. So its mask follows `taskset` and the cpuset, which a bound thread's does not.
  mutable std::thread witness_;
};

} // namespace

std::unique_ptr<System> real_system() { return std::make_unique<Linux>(); }
int own_thread_id() { return int(syscall(SYS_gettid)); }
void name_own_thread(const char* name) { pthread_setname_np(pthread_self(), name); }

#else
namespace {

class OtherSystem : public System {
  Cpus allowed() const override { return {}; }
  int current_cpu() const override { return -1; }
  Time now() const override { return std::chrono::steady_clock::now().time_since_epoch(); }
  std::optional<ThreadTimes> times(int) const override { return {}; }
  bool bind(int, const Cpus&) override { return false; }
};

} // namespace

std::unique_ptr<System> real_system() { return std::make_unique<OtherSystem>(); }
int own_thread_id() { return -1; }
void name_own_thread(const char*) {}

#endif

} // namespace tsllm
