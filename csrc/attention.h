#pragma once

#include <vector>

#include "pages.h"
#include "step.h"

namespace tsllm {

// How a layer departs from plain causal attention.
struct Scoring {
  int window = 0;
  float softcap = 0;
  const float* sinks = nullptr; // for each head, the score of a key whose value is zero
};

// The paged KV cache, and the division of attention over it into tasks.
class Attention {
public:
  Attention(Runtime, const tsllm_config&);

  KvHead head(int layer, int kv_head) const;

  // `queries` and `out` have one row a token, heads side by side.
  void run(int layer, const Scoring&, const std::vector<Rows>&, const float* queries, size_t query_stride, float* out,
           size_t out_stride);

private:
  // A few tokens' queries to one KV head.
  struct Group {
    Rows rows;
    int kv_head;
    int first_segment, segments;
    size_t first_partial; // used only when segments are tasks of their own
  };
  struct Segment {
    int group, index;
  };

  void plan(int window, const std::vector<Rows>&);

  Runtime runtime_;
  tsllm_config config_;
  int group_size_, width_, tokens_per_group_;
  size_t piece_bytes_, block_stride_;
  Pages pages_;
  uint8_t* cache_;
  std::vector<Group> groups_;
  std::vector<Segment> segments_;
  std::vector<float> scratch_, partials_;
};

} // namespace tsllm
