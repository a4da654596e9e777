#pragma once

#include <sys/mman.h>

#include <cstddef>
#include <cstdint>
#include <stdexcept>
#include <string>

#if __has_include(<sanitizer/asan_interface.h>)
#include <sanitizer/asan_interface.h>
#else
#define ASAN_POISON_MEMORY_REGION(address, size)
#define ASAN_UNPOISON_MEMORY_REGION(address, size)
#endif

namespace tsllm {

// Zeroed memory that costs nothing until it is touched, on huge pages where the system has them.
// Pieces are handed out end to end.
class Pages {
public:
  static constexpr size_t kHugePage = 2 << 20;

  explicit Pages(size_t bytes, bool may_be_huge = true) : mapped_(bytes + 2 * kHugePage) {
    base_ = mmap(nullptr, mapped_, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (base_ == MAP_FAILED)
      throw std::runtime_error("cannot reserve " + std::to_string(bytes >> 20) + " MiB of memory");
    first_ = next_ = (uint8_t*)((uintptr_t(base_) + kHugePage - 1) / kHugePage * kHugePage);
#ifdef MADV_HUGEPAGE
    // Whole ones only: a model may have hundreds of these, and each would waste the rest of its last.
    madvise(base_, mapped_, MADV_NOHUGEPAGE);
    if (may_be_huge)
      madvise(next_, bytes / kHugePage * kHugePage, MADV_HUGEPAGE);
#endif
    ASAN_POISON_MEMORY_REGION(base_, mapped_);
  }
  Pages(const Pages&) = delete;
  Pages& operator=(const Pages&) = delete;
  ~Pages() {
    ASAN_UNPOISON_MEMORY_REGION(base_, mapped_);
    munmap(base_, mapped_);
  }

  // Each piece is followed by a gap, in which AddressSanitizer sees an overrun.
  static size_t piece_bytes(size_t bytes) { return (bytes + 127) / 64 * 64; }
  bool has_room(size_t bytes) const { return piece_bytes(bytes) <= size_t((uint8_t*)base_ + mapped_ - next_); }

  template <class T> T* take(size_t count) {
    if (!has_room(count * sizeof(T)))
      throw std::logic_error("more memory taken than was reserved");
    uint8_t* piece = next_;
    next_ += piece_bytes(count * sizeof(T));
    ASAN_UNPOISON_MEMORY_REGION(piece, count * sizeof(T));
    return (T*)piece;
  }

  // Hands the same memory out again, no longer zeroed.
  void rewind() {
    ASAN_POISON_MEMORY_REGION(first_, next_ - first_);
    next_ = first_;
  }

private:
  size_t mapped_;
  void* base_;
  uint8_t *first_, *next_;
};

} // namespace tsllm
