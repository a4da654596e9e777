#pragma once

#include <vector>

#include "runtime/runtime.h"

namespace tsllm {

// Rows of floats, with room in each for whole blocks.
struct Buffer {
  float* data;
  size_t stride;

  float* operator[](int row) const { return data + row * stride; }

  // A stride of a multiple of 1 KiB would put a column of every row into the same few cache sets.
  static size_t stride_for(int width) {
    const int padded = round_up(width, kBlock);
    return padded % 256 ? padded : padded + kLine / sizeof(float);
  }
  static Buffer take(Scratch& scratch, int rows, int width) {
    return {scratch.take<float>(rows * stride_for(width)), stride_for(width)};
  }
};

// Consecutive tokens of one sequence, and the rows of the step that hold them. See tsllm_span.
struct Span {
  int first, count, position, logits;
  const int32_t* tables;
  int table_size, num_tables; // the latter counts all that there is room for
  int state;
  const tsllm_store* stores;
  int num_stores;
  int adapter;

  const int32_t* table(int group) const { return tables + size_t(group) * table_size; }
};

struct Row {
  int token, position, span;
  tsllm_detail detail;
};

// A step's spans and rows.
struct Batch {
  // Checks the numbers that become addresses in the step's own arrays.
  void read(const tsllm_step&);
  // Leaves only the rows that want logits.
  void keep_wanted();

  int size() const { return int(rows.size()); }

  std::vector<Span> spans;
  std::vector<Row> rows;
  std::vector<int> horizons;              // the rows', side by side for the kernels
  std::vector<AdapterTile> adapter_tiles; // the rows that have an adapter, in order of that
  std::vector<int> refined_rows;          // in order
  int embedding_parts = 0;
  bool refines_ends = false;

private:
  void index_rows();
};

} // namespace tsllm
