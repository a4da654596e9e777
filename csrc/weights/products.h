// Rows of a step times whole matrices, shared among the threads.
#pragma once

#include <initializer_list>

#include "weights/adapters.h"

namespace tsllm {

// Room in the scratch memory for the activations that a matrix multiplies.
Activations take_activations(Runtime, const PackedWeights& consumer, int rows);

// What rounding to int8 took from a few rows, itself rounded. An encoder's special tokens have channels twenty times
// the size of the others, which take most of their blocks' range, and every token attends to them.
struct Remainders {
  Remainders() = default;
  // `exact` has a row for each of the batch's refined rows, and is overwritten.
  Remainders(const Batch&, const PackedWeights& consumer, const Activations& rounded, Buffer exact);

  // For the rows and the panel of a task that has just been run.
  void add_to(const Kernels&, const LinearTask&) const;

  const std::vector<int>* rows = nullptr; // null if there are none
  Activations tiled = {};
};

// Rows of floats on their way into products. They are normalised and tiled once for all the matrices
// that take one kind of input.
class Input {
public:
  Input(Runtime runtime, const Batch& batch, Buffer x, const float* norm = nullptr, float eps = 0)
      : runtime(runtime), batch(batch), rows(batch.size()), x_(x), norm_(norm), eps_(eps) {}
  // Rows that are tiled already, for the one matrix that they will meet.
  Input(Runtime runtime, const Batch& batch, const Activations& tiled) : Input(runtime, batch, Buffer{}) {
    tiled_[tiled.kind] = tiled;
  }

  const Activations& tiled_for(const PackedWeights&);

  Remainders remainders; // once it is tiled as int8
  const Runtime runtime;
  const Batch& batch;
  const int rows;

private:
  Buffer x_;
  const float* norm_;
  float eps_;
  Activations tiled_[kInputKinds] = {};
};

struct Product {
  const PackedWeights* packed; // null for a product that is skipped
  Buffer out;
  bool accumulate = false;
  float scale = 1;
  const Target* targets = nullptr;
};

// A product into scratch memory.
Product into_scratch(Input&, const PackedWeights*);

// Up to four products of one input, as one job.
void multiply(Input&, std::initializer_list<Product>);

// A chunk of at most kMostChunkRows rows on its way into a gated MLP.
struct GatedTask {
  Matrix gate, up; // the latter has no cells in an MLP that has no gating
  Activations input;
  int first_input, rows;
  Activations out;
  int first_output;
  const Adaptation *adapted_gate = nullptr, *adapted_up = nullptr;
  Remainders remainders = {};
  Buffer exact_out = {}; // optional: gets the result unrounded for each of the remainders' rows
};

// Makes a gated MLP's inner activations. A task makes one input_group() of them for a chunk: a panel of the gate and
// one of the up projection give exactly one block, so the floats between them never leave the core's own caches.
class GatedJob {
public:
  GatedJob(Runtime, const Activations& out, int chunks, int longest_chunk, const tsllm_activation&);

  // `task / tasks_per_chunk` is the number of the chunk.
  void run(int task, const GatedTask&);

  int tasks_per_chunk;

private:
  const Kernels& kernels_;
  tsllm_activation activation_;
  // Where some threads would have no task, two share a pair of blocks, and the later one rounds it.
  Buffer shared_ = {};
  std::vector<std::atomic<int>> finished_;
};

} // namespace tsllm
