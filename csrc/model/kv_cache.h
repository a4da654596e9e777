#pragma once

#include <vector>

#include "model/segments.h"
#include "model/step.h"

namespace tsllm {

// Which of a cache's layers to attend to, and how that departs from plain causal attention.
struct Scoring {
  int layer, group;
  int window = 0;
  float softcap = 0;
  const float* sinks = nullptr;  // for each head, the score of a key whose value is zero
  bool looks_ahead = false;      // as far as each row's horizon
  const int* horizons = nullptr; // optional: nearer ones than the batch's
  const float* bias = nullptr;   // optional; see AttentionTask
  size_t bias_stride = 0;
};

// A paged KV cache, and the division of attention over it into tasks.
class KvCache {
public:
  // With `viewed`, whose configuration may differ only in its heads, it has that cache's blocks and none of its own.
  KvCache(Runtime, const tsllm_cache_config&, const KvCache* viewed = nullptr);

  // Throws unless every block that the batch will write or read is one of this cache's.
  void check(const Batch&, const Scoring&) const;
  void write(const Batch&, const Scoring&, int row, int kv_head, const float* key, const float* value) const;
  // Rewrites one token's scaled queries in the form that `attend` takes.
  void prepare_queries(float* heads) const { prepare_queries(heads, config.heads); }
  void prepare_queries(float* heads, int count) const;
  // The `queries` and `out` have one row a token, heads side by side.
  void attend(const Batch&, const Scoring&, Buffer queries, Buffer out);
  KvHead head(int layer, int kv_head) const;
  const tsllm_region& region() const { return region_; }

  const Runtime runtime;
  const tsllm_cache_config config;

private:
  // A few tokens' queries to one KV head.
  struct QueryGroup {
    int first_row, tokens, position;
    const int32_t* table;
    const int* horizons; // or null
    int kv_head;
    int first_segment;
  };
  struct Call {
    const Scoring& scoring;
    Buffer queries, out;
  };

  void plan(const Batch&, const Scoring&);
  void attend_segment(const Call&, const QueryGroup&, int index, float* partials) const;
  void finish(const Call&, const QueryGroup&, const float* totals) const;

  int heads_per_kv_, width_, stride_, tokens_per_group_;
  size_t piece_bytes_, block_stride_;
  Pages pages_;
  uint8_t* blocks_;
  tsllm_region region_ = {blocks_, int64_t(block_stride_), config.blocks};
  std::vector<QueryGroup> groups_;
  SegmentPlan segments_;
};

} // namespace tsllm

struct tsllm_cache : tsllm::KvCache {
  using KvCache::KvCache;
};
