// A product for each head, of that head's own inputs.
#pragma once

#include "weights/products.h"

namespace tsllm {

// The heads' matrices are the rows of one, each padded to whole panels. They are parts of one matrix of the model, so
// an adapter's `up` has every head's panels and its `down` serves them all. Where they are `transposed`, it is the
// other way round: `up` has the panels of one head, and `down` is [head][rank][inputs].
struct HeadMatrices {
  const PackedWeights& packed;
  int heads;
  bool transposed;

  int panels() const { return packed.panels() / heads; }
};

// Where the heads' vectors are in each row.
struct HeadRows {
  Buffer rows;
  int step; // from one head to the next

  float* at(int row, int head) const { return rows[row] + head * step; }
};

// Takes its scratch memory once, for any number of runs.
class HeadProducts {
public:
  HeadProducts(const HeadMatrices&, const Batch&, int most_rows);

  // Multiplies so many rows of `in`, which are the batch's from `first_row` on.
  void run(int first_row, int rows, HeadRows in, HeadRows out) const;

private:
  struct Task {
    int thread, head, begin, end; // the last two are panels of the head
    int first_row, rows;
    HeadRows out;
  };

  void adapt(const Task&) const;

  const HeadMatrices matrices_;
  const Runtime runtime_;
  const Batch& batch_;
  const bool is_adapted_;
  std::vector<Activations> tiled_;     // for each thread
  Buffer widened_ = {}, lowered_ = {}; // kAdapterRows for each thread
};

} // namespace tsllm
