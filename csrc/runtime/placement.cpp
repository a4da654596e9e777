#include "runtime/placement.h"

#include <algorithm>
#include <future>
#include <utility>

namespace tsllm {

constexpr unsigned kJobsPerGlance = 32; // at the clock
// A review reads a small file for each helper, so more helpers are reviewed less often.
constexpr std::chrono::milliseconds kReviewPeriod{50}, kReviewPeriodPerHelper{1};
constexpr std::chrono::seconds kQuietPeriod{1};
// A helper is crowded if it waited for a core for this long, and for a quarter as long as it ran.
constexpr std::chrono::milliseconds kLeastCrowdedWait{4};

Placement::Placement(std::unique_ptr<System> system, std::vector<Processor> processors,
                     const std::vector<int>& thread_ids, Binding most)
    : system_(std::move(system)), allowed_(system_->allowed()),
      topology_(std::move(processors), allowed_, int(thread_ids.size())), most_(most),
      level_(std::min(most, Binding::kNodes)) {
  for (size_t thread = 1; thread < thread_ids.size(); thread++)
    helpers_.push_back({thread_ids[thread], {}, {}});
}

bool Placement::update(int active) {
  const bool is_stale = (jobs_++ % kJobsPerGlance == 0 && review()) || active != active_;
  if (is_stale) {
    active_ = active;
    reseat();
  }
  if (!make_way_for_caller() && !is_stale)
    return false;
  bind_helpers();
  return true;
}

// True if the mask or the level has changed.
bool Placement::review() {
  const System::Time now = system_->now();
  if (now < next_review_)
    return false;
  next_review_ = now + kReviewPeriod + kReviewPeriodPerHelper * helpers_.size();

  int crowded = 0;
  bool is_known = true;
  for (Helper& helper : helpers_) {
    const auto before = std::exchange(helper.times, system_->times(helper.id));
    if (!before || !helper.times) {
      is_known = false;
      continue;
    }
    const System::Time waited = helper.times->waiting - before->waiting;
    crowded += waited >= kLeastCrowdedWait && 4 * waited >= helper.times->running - before->running;
  }
  const Binding level = level_;
  if (crowded) {
    // A few busy processes are not worth reading weights from afar.
    const bool leaves_nodes = seating_.binding != Binding::kCores && 4 * crowded >= active_ - 1;
    level_ = std::min(level_, leaves_nodes ? Binding::kNone : Binding::kNodes);
    quiet_from_ = now + kQuietPeriod;
  } else if (now >= quiet_from_) {
    level_ = is_known ? most_ : std::min(most_, Binding::kNodes); // a pin that cannot be watched is not safe
  }

  Cpus allowed = system_->allowed();
  if (allowed.empty() || allowed == allowed_)
    return level != level_;
  allowed_ = std::move(allowed);
  for (Helper& helper : helpers_)
    if (!helper.bound.empty())
      helper.bound = {-1}; // whoever changed the mask may have changed the helper's too
  return true;
}

void Placement::reseat() {
  seating_ = topology_.seat(active_, allowed_, level_);
  caller_cpu_ = -1;
}

// True if it has traded seats with a helper.
bool Placement::make_way_for_caller() {
  if (seating_.binding == Binding::kNone)
    return false;
  const int cpu = system_->current_cpu();
  if (std::exchange(caller_cpu_, cpu) == cpu)
    return false;
  std::vector<Seat>& seats = seating_.seats;
  const auto taken = std::find_if(seats.begin(), seats.end(), [&](const Seat& seat) {
    return std::binary_search(seat.cpus.begin(), seat.cpus.end(), cpu);
  });
  if (taken == seats.begin() || taken == seats.end())
    return false;
  std::iter_swap(seats.begin(), taken);
  return true;
}

// If the system refuses, the helper stays where it may be: the mask has just shrunk, or binding is forbidden.
void Placement::bind_helpers() {
  for (size_t thread = 1; thread <= helpers_.size(); thread++) {
    Helper& helper = helpers_[thread - 1];
    const Cpus& cpus = thread < seating_.seats.size() ? seating_.seats[thread].cpus : allowed_;
    if (cpus != (helper.bound.empty() ? allowed_ : helper.bound) && system_->bind(helper.id, cpus))
      helper.bound = cpus;
  }
}

void Placement::on_each_node(int most_parts, const std::function<void(int, int, int)>& f) {
  std::vector<std::future<void>> running;
  for (int node = 0; node < shares().size(); node++)
    for (int part = 0, parts = std::min(most_parts, shares().cores(node)); part < parts; part++)
      running.push_back(std::async(std::launch::async, [this, &f, node, part, parts] {
        system_->bind(own_thread_id(), topology_.cpus_of(node, allowed_));
        f(node, part, parts);
      }));
}

} // namespace tsllm
