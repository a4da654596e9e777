#pragma once

#include <stdexcept>

#include "kernels/kernels.h"
#include "runtime/memory.h"
#include "runtime/pool.h"

namespace tsllm {

// The kernels, the threads and the memory that some work uses.
struct Runtime {
  const Kernels& kernels;
  Pool& pool;
  Scratch& scratch;
  Arena& arena;

  Runtime with(const Kernels& other) const { return {other, pool, scratch, arena}; }
};

inline void require(bool condition, const char* problem) {
  if (!condition)
    throw std::invalid_argument(problem);
}

} // namespace tsllm
