// The division of attention into tasks. A group of queries meets its keys one segment at a time, and the segments'
// partial sums are merged in order, so the result is the same whether a task takes a whole group or one segment.
#pragma once

#include <algorithm>
#include <vector>

#include "runtime/runtime.h"

namespace tsllm {

// tsllm/runners/cpu/footprint.py counts the memory that these lead to.
constexpr int kGroupsPerThread = 4; // fewer would not keep the threads evenly busy
constexpr size_t kPartialFloatsPerThread = 1 << 17;

class SegmentPlan {
public:
  // A query's sums are `width` floats, and no group has more than `most_queries`.
  SegmentPlan(Runtime runtime, int width, int most_queries)
      : runtime_(runtime), width_(width), stride_(width + kPartialExtra), most_queries_(most_queries) {}

  // Takes the most scratch memory that a run can need, for all runs of this plan. Otherwise each takes its own.
  void reserve() {
    const size_t totals = size_t(kGroupsPerThread) * most_queries_ * stride_;
    reserved_ = take(runtime_.pool.threads() * (totals + std::max(totals, kPartialFloatsPerThread)));
  }

  void clear() {
    groups_.clear();
    floats_ = most_segments_ = 0;
  }

  void add(int queries, int segments) {
    groups_.push_back({queries, segments, floats_});
    floats_ += size_t(queries) * stride_;
    most_segments_ = std::max(most_segments_, segments);
  }

  // attend(group, index, partials) writes a row for each query over one of the group's segments, counted from 0.
  // finish(group, totals) gets those rows merged.
  template <class Attend, class Finish> void run(const Attend& attend, const Finish& finish) {
    if (most_segments_ > 1 && int(groups_.size()) < kGroupsPerThread * runtime_.pool.threads())
      run_by_segments(attend, finish);
    else
      run_by_groups(attend, finish);
  }

private:
  struct Group {
    int queries, segments;
    size_t offset; // of its rows among those of all groups, in floats
  };

  float* take(size_t floats) const { return reserved_ ? reserved_ : runtime_.scratch.take<float>(floats); }

  void merge(const Group& g, float* totals, const float* partials) const {
    for (int query = 0; query < g.queries; query++)
      runtime_.kernels.merge(totals + query * stride_, partials + query * stride_, width_);
  }

  // The first segment's sums are the totals so far.
  template <class Attend, class Finish> void run_by_groups(const Attend& attend, const Finish& finish) {
    const size_t floats = size_t(most_queries_) * stride_;
    float* sums = take(2 * floats * runtime_.pool.threads());
    runtime_.pool.run(int(groups_.size()), [&](int group, int thread) {
      float *totals = sums + 2 * floats * thread, *partials = totals + floats;
      attend(group, 0, totals);
      for (int index = 1; index < groups_[group].segments; index++) {
        attend(group, index, partials);
        merge(groups_[group], totals, partials);
      }
      finish(group, totals);
    });
  }

  // The segments go in waves, so that the partial sums that wait to be merged do not grow with the context.
  template <class Attend, class Finish> void run_by_segments(const Attend& attend, const Finish& finish) {
    const size_t room = kPartialFloatsPerThread * runtime_.pool.threads() / floats_;
    const int wave = int(std::clamp<size_t>(room, 1, most_segments_));
    float *totals = take(floats_ * (1 + wave)), *partials = totals + floats_;
    for (int first = 0; first < most_segments_; first += wave) {
      const int count = std::min(wave, most_segments_ - first);
      runtime_.pool.run(int(groups_.size()) * count, [&](int task, int) {
        const int group = task / count, i = task % count;
        if (first + i < groups_[group].segments)
          attend(group, first + i, (first + i ? partials + i * floats_ : totals) + groups_[group].offset);
      });
      runtime_.pool.run(int(groups_.size()), [&](int group, int) {
        const Group& g = groups_[group];
        for (int i = first == 0; i < std::min(count, g.segments - first); i++)
          merge(g, totals + g.offset, partials + i * floats_ + g.offset);
        if (first + count == most_segments_)
          finish(group, totals + g.offset);
      });
    }
  }

  const Runtime runtime_;
  const int width_, stride_, most_queries_;
  std::vector<Group> groups_;
  size_t floats_ = 0; // of one segment of every group
  int most_segments_ = 0;
  float* reserved_ = nullptr;
};

} // namespace tsllm
