// What a step's adapters add to one product.
#pragma once

#include <initializer_list>

#include "model/step.h"
#include "weights/packed_weights.h"

namespace tsllm {

// The first of an adapter's products is a job of its own, since every output needs all of its result. The second
// follows the matrix's own product panel by panel, while those outputs are in the cache.
class Adaptation {
public:
  Adaptation() = default;
  // Does nothing, here or later, unless both the matrix and some row have an adapter.
  Adaptation(const Batch&, const PackedWeights*, const Activations& input);

  // The first products of several, as one job.
  static void lower(std::initializer_list<const Adaptation*>);
  // The second, for the rows and the panel of a task that has just been run.
  void add_to(const LinearTask&) const;

private:
  const tsllm_adapter* adapter_of(const AdapterTile& tile) const {
    return packed_ ? packed_->adapter(tile.adapter) : nullptr;
  }

  const std::vector<AdapterTile>* tiles_ = nullptr;
  const PackedWeights* packed_ = nullptr;
  Activations input_ = {};
  Buffer lowered_ = {};
};

} // namespace tsllm
