// Memory for weights, and for the temporary results of a block.
#pragma once

#include <algorithm>
#include <memory>
#include <vector>

#include "runtime/pages.h"

namespace tsllm {

// Lays small matrices end to end, so that they share huge pages and a prefetch runs on from one into the next.
// A mapping is returned to the system when the last piece of it is dropped.
class Arena {
public:
  std::shared_ptr<uint8_t> take(size_t bytes, bool may_be_huge = true) {
    std::weak_ptr<Pages>& current = current_[may_be_huge];
    std::shared_ptr<Pages> pages = current.lock();
    if (bytes > kMapping / 4)
      pages = std::make_shared<Pages>(bytes, may_be_huge);
    else if (!pages || !pages->has_room(bytes))
      current = pages = std::make_shared<Pages>(kMapping, may_be_huge);
    return {pages, pages->take<uint8_t>(bytes)};
  }

  size_t weight_bytes = 0; // of all the matrices that have been made

private:
  static constexpr size_t kMapping = 256 << 20;
  std::weak_ptr<Pages> current_[2]; // of small pages, and of huge ones
};

// Uninitialised memory that is valid until the next reset(). Every block reuses the same bytes, so a
// small step's stay in the cache. It grows to what the largest block has needed.
class Scratch {
public:
  template <class T> T* take(size_t count) {
    const size_t bytes = count * sizeof(T);
    used_ += Pages::piece_bytes(bytes);
    peak_ = std::max(peak_, used_);
    if (mappings_.empty() || !mappings_.back()->has_room(bytes))
      grow();
    return mappings_.back()->take<T>(count);
  }

  void reset() {
    if (mappings_.size() > 1)
      mappings_.clear(); // the next take() maps enough for all of them
    else if (!mappings_.empty())
      mappings_.back()->rewind();
    used_ = 0;
  }

  size_t peak_bytes() const { return peak_; }

private:
  void grow() { mappings_.push_back(std::make_unique<Pages>(std::max<size_t>(2 * peak_, 8 << 20))); }

  std::vector<std::unique_ptr<Pages>> mappings_;
  size_t used_ = 0, peak_ = 0;
};

} // namespace tsllm
