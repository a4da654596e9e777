#pragma once

#include <chrono>
#include <memory>
#include <optional>
#include <vector>

namespace tsllm {

using Cpus = std::vector<int>; // in order

// What placing threads needs of the operating system. Tests have one with any number of cores.
class System {
public:
  using Time = std::chrono::nanoseconds;
  struct ThreadTimes {
    Time running, waiting; // so far: on a core, and ready to run but without one
  };

  virtual ~System() = default;

  // The affinity mask that a helper would have now if it had never been bound. Empty if that is not known.
  virtual Cpus allowed() const = 0;
  virtual int current_cpu() const = 0;
  virtual Time now() const = 0;
  virtual std::optional<ThreadTimes> times(int thread_id) const = 0;
  // False if the system refuses.
  virtual bool bind(int thread_id, const Cpus&) = 0;
};

// Linux. Elsewhere it knows no mask, and so nothing is bound.
std::unique_ptr<System> real_system();

// The system's number for the calling thread.
int own_thread_id();
void name_own_thread(const char* name);

} // namespace tsllm
