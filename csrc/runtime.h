#pragma once

#include <stdexcept>

#include "kernels.h"
#include "pool.h"

namespace tsllm {

// The kernels and the threads that some work runs on.
struct Runtime {
  const Kernels& kernels;
  Pool& pool;
};

inline void require(bool condition, const char* problem) {
  if (!condition)
    throw std::invalid_argument(problem);
}

} // namespace tsllm
