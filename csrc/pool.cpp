#include "pool.h"

#include <chrono>

namespace tsllm {

// Longer than the gaps within a step, and far shorter than a scheduler's time slice. A thread that
// sleeps frees its core for whichever thread it is waiting for.
constexpr std::chrono::microseconds kSpin{100};

static void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

template <class Ready> void Pool::Gate::wait(Ready ready) {
  if (ready())
    return;
  const auto deadline = std::chrono::steady_clock::now() + kSpin;
  do {
    for (int i = 0; i < 64; i++, relax())
      if (ready())
        return;
    std::this_thread::yield(); // returns at once unless another thread wants this core
  } while (std::chrono::steady_clock::now() < deadline);
  std::unique_lock<std::mutex> lock(mutex_);
  sleepers_++;
  changed_.wait(lock, ready);
  sleepers_--;
}

void Pool::Gate::wake() {
  if (sleepers_ == 0)
    return;
  {
    std::lock_guard<std::mutex> lock(mutex_);
  } // a sleeper is now either waiting or yet to test
  changed_.notify_all();
}

Pool::Pool(int threads) : runs_(threads) {
  try {
    for (int thread = 1; thread < threads; thread++)
      helpers_.emplace_back(&Pool::serve, this, thread);
  } catch (...) {
    stop();
    throw;
  }
}

Pool::~Pool() { stop(); }

void Pool::stop() {
  stopping_ = true;
  started_.wake();
  for (std::thread& helper : helpers_)
    helper.join();
}

void Pool::share(int tasks, const void* closure, Call call) {
  closure_ = closure;
  call_ = call;
  unfinished_.store(tasks, std::memory_order_relaxed);
  const uint64_t n = threads();
  for (uint64_t i = 0; i < n; i++)
    runs_[i].bounds.store(tasks * i / n | tasks * (i + 1) / n << 32, std::memory_order_release);
  jobs_++;
  started_.wake();
  work(0);
  finished_.wait([this] { return unfinished_ == 0; });
}

// A thread reads the job only once it holds one of its tasks, and the job cannot end before the
// thread reports. So a thread that arrives late simply joins whichever job is current.
void Pool::work(int thread) {
  int done = 0;
  for (int i = 0; i < threads(); i++) {
    std::atomic<uint64_t>& run = runs_[(thread + i) % threads()].bounds;
    for (uint64_t bounds = run.load(); uint32_t(bounds) < bounds >> 32;) {
      if (!run.compare_exchange_weak(bounds, i == 0 ? bounds + 1 : bounds - (1ull << 32)))
        continue;
      call_(closure_, i == 0 ? uint32_t(bounds) : (bounds >> 32) - 1, thread);
      done++;
      bounds = run.load();
    }
  }
  if (done && unfinished_.fetch_sub(done) == done)
    finished_.wake();
}

void Pool::serve(int thread) {
  for (uint64_t seen = 0; !stopping_;) {
    started_.wait([&] { return jobs_ != seen || stopping_; });
    seen = jobs_;
    work(thread);
  }
}

} // namespace tsllm
