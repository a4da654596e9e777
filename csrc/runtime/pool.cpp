#include "runtime/pool.h"

#include <algorithm>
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

Pool::Pool(int threads) : active_(threads), runs_(threads), open_((threads + 63) / 64) {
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
  resumed_.wake();
  for (std::thread& helper : helpers_)
    helper.join();
}

void Pool::limit_threads(int count) {
  active_ = std::clamp(count, 1, threads());
  resumed_.wake();
}

void Pool::share(int tasks, int team, const void* closure, Call call) {
  closure_ = closure;
  call_ = call;
  unfinished_.store(tasks, std::memory_order_relaxed);
  const uint64_t n = team;
  for (uint64_t first = 0; first < n; first += 64)
    open_[first / 64].bits.store(n - first < 64 ? (1ull << (n - first)) - 1 : ~0ull, std::memory_order_relaxed);
  for (uint64_t i = 0; i < n; i++)
    runs_[i].bounds.store(tasks * i / n | tasks * (i + 1) / n << 32, std::memory_order_release);
  jobs_++;
  started_.wake();
  work(0);
  finished_.wait([this] { return unfinished_ == 0; });
}

// A thread reads the job only once it holds one of its tasks, and the job cannot end before the
// thread reports. So a thread that arrives late simply joins whichever job is current.
//
// Each looks at the open runs after its own and then at those before, so that thieves spread out.
void Pool::work(int thread) {
  int done = take_from(thread, thread);
  const int words = int(open_.size());
  const uint64_t later = ~0ull << thread % 64;
  for (int i = 0; i <= words; i++) {
    const int word = (thread / 64 + i) % words;
    uint64_t unseen = i == 0 ? later : i == words ? ~later : ~0ull;
    while (const uint64_t open = open_[word].bits.load(std::memory_order_relaxed) & unseen) {
      const int bit = __builtin_ctzll(open);
      unseen &= ~(1ull << bit);
      done += take_from(word * 64 + bit, thread);
    }
  }
  if (done && unfinished_.fetch_sub(done) == done)
    finished_.wake();
}

// Runs tasks until the run has none, and returns how many. Whoever takes the last one clears the run's bit.
int Pool::take_from(int run, int thread) {
  std::atomic<uint64_t>& shared = runs_[run].bounds;
  int done = 0;
  for (uint64_t bounds = shared.load(); uint32_t(bounds) < bounds >> 32;) {
    const uint32_t next = uint32_t(bounds), last = (bounds >> 32) - 1;
    if (!shared.compare_exchange_weak(bounds, run == thread ? bounds + 1 : bounds - (1ull << 32)))
      continue;
    if (next == last)
      open_[run / 64].bits.fetch_and(~(1ull << run % 64), std::memory_order_relaxed);
    call_(closure_, run == thread ? next : last, thread);
    done++;
    bounds = shared.load();
  }
  return done;
}

void Pool::serve(int thread) {
  for (uint64_t seen = 0; !stopping_;) {
    started_.wait([&] { return jobs_ != seen || stopping_; });
    // A run whose thread stops here is taken by the others, like that of any thread that is late.
    if (thread >= active_.load(std::memory_order_relaxed))
      resumed_.wait([&] { return thread < active_ || stopping_; });
    seen = jobs_;
    work(thread);
  }
}

} // namespace tsllm
