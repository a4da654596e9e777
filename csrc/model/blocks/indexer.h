#pragma once

#include "model/blocks/filter.h"
#include "model/sparse_attention.h"

namespace tsllm {

// Chooses the groups of keys that each query of sparse attention sees.
class Indexer {
public:
  // Null unless the attention has one. `rope` is the attention's own, or null.
  static std::unique_ptr<Indexer> of(Context&, const tsllm_attention&, const Rope* rope);
  Indexer(Context&, const tsllm_attention&, const Rope* rope);

  // The attention checks the block tables.
  void check() const;
  // Caches the key of each group that one of the step's tokens completes. `input` is the attention's.
  void cache_keys(Input& input) const;
  Selection select(Input& input) const;

private:
  // A few consecutive rows of one span, which pass over the keys together.
  struct Tile {
    int first_row, rows;
  };

  float* group_key(int row, int group) const;
  int complete_groups(int row) const { return (context_.batch.rows[row].position + 1) / group_size_; }
  std::vector<Tile> plan() const;
  Buffer queries(Input&) const;
  void rank(const Tile&, Buffer queries, int piece, int pieces, uint64_t* work, uint64_t* found) const;

  const Context& context_;
  const Runtime runtime_;
  int heads_, head_dim_, width_, group_size_, top_groups_, table_;
  const PackedWeights &query_, &key_;
  Norm query_norm_, key_norm_;
  const Rope* rope_;
  float* cache_;
  std::unique_ptr<Filter> pooling_; // in an attention that caches
};

} // namespace tsllm
