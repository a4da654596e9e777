#include "runtime/pool.h"

#include <chrono>
#include <stdexcept>

namespace tsllm {

// Longer than the gaps within a step, and far shorter than a scheduler's time slice. A thread that
// sleeps frees its core for whichever thread it is waiting for.
constexpr std::chrono::microseconds kSpin{100};
// Beside a busy process, a yield gives away a whole time slice, so a thread sits out the usual gaps between jobs first.
constexpr std::chrono::microseconds kBeforeYielding{20};
// A helper that has had its core for this long offers it between jobs, or it would lose it while it holds a task.
constexpr std::chrono::microseconds kTurn{1000};
constexpr int kFewRuns = 4;    // looking at each of so many costs less than keeping their bits
constexpr int kMostAtOnce = 8; // tasks that a thread takes from its own run

constexpr auto kRelaxed = std::memory_order_relaxed;

static void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

using Clock = std::chrono::steady_clock;
static thread_local Clock::time_point turn_began;

// Returns at once unless another thread wants this core.
static void offer_core() {
  std::this_thread::yield();
  turn_began = Clock::now();
}

// False if it is time to sleep.
template <class Ready> static bool spin_until(Ready ready) {
  if (ready())
    return true;
  const Clock::time_point start = Clock::now();
  for (Clock::duration waited{}; waited < kSpin; waited = Clock::now() - start) {
    if (waited >= kBeforeYielding)
      offer_core();
    for (int i = 0; i < 64; i++, relax())
      if (ready())
        return true;
  }
  return false;
}

template <class Ready> void Pool::Gate::sleep_until(Ready ready) {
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

Pool::Pool(int threads)
    : runs_(threads), words_((threads + 63) / 64), active_(threads), dealt_(threads), thread_ids_(threads) {
  if (threads > kFewRuns)
    open_ = std::vector<OpenRuns>(words_);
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

// No helper reads what this changes before it has had a run.
void Pool::place(std::vector<Processor> processors, Binding most, std::unique_ptr<System> system) {
  if (placement_ || jobs_ > 0)
    throw std::logic_error("threads are placed once, before their first job");
  std::vector<int> ids(threads());
  for (int thread = 1; thread < threads(); thread++)
    finished_.sleep_until([&] { return (ids[thread] = thread_ids_[thread]) != 0; });
  auto placement = std::make_unique<Placement>(std::move(system), std::move(processors), ids, most);
  if (const int nodes = placement->shares().size(); nodes > 1) {
    open_ = std::vector<OpenRuns>(size_t(nodes) * words_);
    nodes_ = nodes;
  }
  placement_ = std::move(placement);
}

void Pool::form_teams(int active) {
  teams_.assign(nodes_, {});
  for (int thread = 0; thread < active; thread++)
    teams_[placement_ ? placement_->seating().seats[thread].node : 0].push_back(thread);
  teamed_ = active;
}

// With sweeps, each node's team divides that node's tasks, which are numbered from 0. Otherwise the first threads
// divide them all.
void Pool::share(int tasks, int active, const Job& job, const Sweeps* sweeps, size_t size) {
  if ((placement_ && placement_->update(active)) || active != teamed_)
    form_teams(active);

  // The bits are set before any run is published, so that none is cleared too soon.
  for (int node = 0; node < nodes_; node++) {
    const std::vector<int>& team = teams_[node];
    const uint64_t total = sweeps ? placement_->shares().tasks(node, sweeps, size) : tasks;
    const uint64_t runs = std::min<uint64_t>(total, sweeps ? team.size() : active);
    uint64_t bits[kMostThreads / 64];
    std::fill_n(bits, words_, 0);
    for (size_t member = 0; member < team.size(); member++) {
      const uint64_t thread = team[member], i = sweeps ? member : thread;
      dealt_[thread] = i < runs ? total * i / runs | total * (i + 1) / runs << 32 : 0;
      bits[thread / 64] |= uint64_t(i < runs) << thread % 64;
    }
    for (int word = 0; word < words_ && !open_.empty(); word++)
      open_[node * words_ + word].bits.store(bits[word], kRelaxed);
  }
  const uint64_t number = jobs_.load(kRelaxed) + 1;
  for (int node = 0; node < nodes_; node++)
    for (const int thread : teams_[node])
      if (Run& run = runs_[thread]; dealt_[thread] || thread == 0) { // the caller steals by its run's node
        run.closure = job.closure;
        run.call = job.call;
        run.is_even.store(job.is_even, kRelaxed);
        run.node.store(node, kRelaxed);
        run.bounds.store(dealt_[thread], std::memory_order_release);
        run.job_number.store(number, std::memory_order_release);
      }
  jobs_ = number;
  started_.wake();

  const int own = take_from(0, 0);
  left_to_helpers_ += tasks - own - steal(0);
  const auto is_finished = [this] { return done_by_helpers_ == left_to_helpers_; };
  if (!spin_until(is_finished)) {
    awaited_ = left_to_helpers_;
    finished_.sleep_until(is_finished);
  }
}

// Runs tasks until the run has none, and returns how many. Whoever takes the last one clears the run's bit.
//
// A thread reads the job only once it holds one of its tasks, and the job cannot end before the
// thread reports. So a thread that arrives late simply joins whichever job is current.
int Pool::take_from(int index, int thread) {
  Run& run = runs_[index];
  const bool is_own = index == thread;
  int done = 0;
  for (uint64_t bounds = run.bounds.load(); uint32_t(bounds) < bounds >> 32;) {
    const int next = int(uint32_t(bounds)), end = int(bounds >> 32);
    const int count = is_own && run.is_even.load(kRelaxed) ? std::clamp((end - next) / 3, 1, kMostAtOnce) : 1;
    if (!run.bounds.compare_exchange_weak(bounds, is_own ? bounds + count : bounds - (1ull << 32)))
      continue;
    const int node = run.node.load(kRelaxed), first = is_own ? next : end - 1;
    const bool is_last = count == end - next;
    if (is_last && !open_.empty())
      open_[node * words_ + index / 64].bits.fetch_and(~(1ull << index % 64), kRelaxed);
    run.call(run.closure, node, first, first + count, thread);
    done += count;
    if (is_last)
      break;
    bounds = run.bounds.load();
  }
  return done;
}

// On each node, a thief looks at the runs after its own and then at those before, so that thieves spread out.
int Pool::steal(int thread) {
  int done = 0;
  if (open_.empty()) {
    for (int i = 1; i < threads(); i++)
      done += take_from((thread + i) % threads(), thread);
    return done;
  }
  const int nodes = nodes_, home = runs_[thread].node.load(kRelaxed);
  const uint64_t later = ~0ull << thread % 64;
  for (int away = 0; away < nodes; away++)
    for (int i = 0; i <= words_; i++) {
      const int word = (thread / 64 + i) % words_;
      const std::atomic<uint64_t>& bits = open_[(home + away) % nodes * words_ + word].bits;
      uint64_t unseen = i == 0 ? later : i == words_ ? ~later : ~0ull;
      while (const uint64_t open = bits.load(kRelaxed) & unseen) {
        const int bit = __builtin_ctzll(open);
        unseen &= ~(1ull << bit);
        done += take_from(word * 64 + bit, thread);
      }
    }
  return done;
}

void Pool::report(int done) {
  if (!done)
    return;
  const uint64_t total = done_by_helpers_ += done;
  if (total == awaited_)
    finished_.wake();
}

void Pool::serve(int thread) {
  name_own_thread("tsllm-pool");
  thread_ids_[thread] = own_thread_id();
  finished_.wake();
  const Run& run = runs_[thread];
  uint64_t worked = 0, seen = 0; // the last job in which it had a run, and the last that it knows of
  while (!stopping_) {
    // A run whose thread stops here is taken by the others, like that of any thread that is late.
    if (thread >= active_.load(kRelaxed))
      resumed_.sleep_until([&] { return thread < active_ || stopping_; });
    if (spin_until([&] { return run.job_number.load(std::memory_order_acquire) != worked; })) {
      seen = worked = run.job_number;
      report(take_from(thread, thread)); // at once, since the caller may be waiting for nothing else
      report(steal(thread));
      if (Clock::now() - turn_began > kTurn)
        offer_core();
    } else { // it stays awake during jobs that are too small to have a run for it
      started_.sleep_until([&] { return jobs_ != seen || stopping_; });
      seen = jobs_;
      turn_began = Clock::now();
    }
  }
}

} // namespace tsllm
