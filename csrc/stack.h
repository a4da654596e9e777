#pragma once

#include <vector>

#include "pages.h"
#include "runtime.h"

namespace tsllm {

// Tiled matrices of one shape: a linear layer, an embedding, or a layer's experts. See tsllm_stack_new.
class Stack {
public:
  // Shared by all the stacks of a runtime, which takes one call at a time.
  struct Scratch {
    struct alignas(kLine) Line {
      uint8_t bytes[kLine];
    };
    // Some rows that meet one matrix. In the activations, each matrix's rows start a tile.
    struct Chunk {
      int matrix, first_input, first_output, rows;
    };
    std::vector<Line> activations;
    std::vector<Chunk> chunks;
    std::vector<int> input_rows;
  };

  Stack(Runtime, Scratch&, int format, int count, int outputs, int inputs);

  void set_rows(int64_t first_row, int rows, const void* values, const void* scales);
  void read_rows(const int64_t* rows, int count, float* out) const;
  void multiply(int first_matrix, int matrices, const int64_t* counts, int rows, const float* x, float* out);

private:
  Matrix matrix(int index) const;

  Runtime runtime_;
  Scratch& scratch_;
  int count_, outputs_, inputs_;
  Matrix first_;
  Pages pages_;
};

} // namespace tsllm
