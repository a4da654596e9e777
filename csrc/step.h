#pragma once

#include <vector>

#include "runtime.h"

namespace tsllm {

// Consecutive tokens of one sequence, and the rows of the step that hold them.
struct Rows {
  int first, count;
  int position;
  const int32_t* table;
};

// Where a row's key and value go.
struct Slot {
  int position, block;
};

// A step's spans, with every number checked that becomes an address in the KV cache.
struct StepRows {
  void read(const tsllm_step&, int kv_blocks);

  std::vector<Rows> sequences;
  std::vector<Slot> slots; // one for each row
};

} // namespace tsllm
