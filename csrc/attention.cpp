#include "attention.h"

#include <algorithm>
#include <cmath>

namespace tsllm {

constexpr int kQueriesPerGroup = 48; // each segment that is fetched serves this many

static const tsllm_config& checked(const tsllm_config& c) {
  for (const int size : {c.layers, c.heads, c.kv_heads, c.head_dim})
    require(size > 0 && size <= 1 << 14, "the layers, the heads and their size must be between 1 and 2^14");
  require(c.heads % c.kv_heads == 0, "the heads must be a multiple of the KV heads");
  require(c.kv_blocks > 0, "the KV cache needs at least one block");
  require(c.kv_format == TSLLM_F32 || c.kv_format == TSLLM_F16, "the KV cache is float32 or float16");
  return c;
}

// A block holds all layers, so that memory is touched in the order that blocks are handed out. An
// odd number of pieces keeps one head's blocks from competing for the same cache sets.
Attention::Attention(Runtime runtime, const tsllm_config& c)
    : runtime_(runtime), config_(checked(c)), group_size_(c.heads / c.kv_heads), width_(round_up(c.head_dim, 16)),
      tokens_per_group_(std::max(1, kQueriesPerGroup / group_size_)),
      piece_bytes_(2 * kKvBlock * width_ * (c.kv_format == TSLLM_F16 ? sizeof(Half) : sizeof(float))),
      block_stride_((c.layers * c.kv_heads | 1) * piece_bytes_), pages_(c.kv_blocks * block_stride_),
      cache_(pages_.take<uint8_t>(c.kv_blocks * block_stride_)),
      scratch_(size_t(runtime.pool.threads()) * 2 * tokens_per_group_ * group_size_ * (width_ + kPartialExtra)) {}

KvHead Attention::head(int layer, int kv_head) const {
  return {cache_ + (layer * config_.kv_heads + kv_head) * piece_bytes_, block_stride_, width_,
          config_.kv_format == TSLLM_F16};
}

// Heads come first, so that a thread's run of tasks keeps returning to the same keys.
void Attention::plan(int window, const std::vector<Rows>& all_rows) {
  groups_.clear();
  segments_.clear();
  for (int kv_head = 0; kv_head < config_.kv_heads; kv_head++)
    for (const Rows& rows : all_rows)
      for (int token = 0; token < rows.count; token += tokens_per_group_) {
        const int count = std::min(tokens_per_group_, rows.count - token), position = rows.position + token;
        const int first = window ? std::max(0, position + 1 - window) / kSegment : 0;
        groups_.push_back({{rows.first + token, count, position, rows.table},
                           kv_head,
                           first,
                           ceil_div(position + count, kSegment) - first,
                           0});
      }
  // Too few groups to keep the threads evenly busy: share out their segments instead.
  if (int(groups_.size()) >= 4 * runtime_.pool.threads())
    return;
  size_t floats = 0;
  for (size_t g = 0; g < groups_.size(); g++) {
    groups_[g].first_partial = floats;
    floats += size_t(groups_[g].segments) * groups_[g].rows.count * group_size_ * (width_ + kPartialExtra);
    for (int index = 0; index < groups_[g].segments; index++)
      segments_.push_back({int(g), index});
  }
  if (segments_.size() == groups_.size())
    segments_.clear();
  else if (partials_.size() < floats)
    partials_.resize(floats);
}

void Attention::run(int layer, const Scoring& scoring, const std::vector<Rows>& all_rows, const float* queries,
                    size_t query_stride, float* out, size_t out_stride) {
  plan(scoring.window, all_rows);
  const Kernels& kernels = runtime_.kernels;
  const int head_dim = config_.head_dim, stride = width_ + kPartialExtra;
  const auto attend = [&](const Group& g, int index, float* partials) {
    kernels.attend({head(layer, g.kv_head), g.rows.table,
                    queries + g.rows.first * query_stride + g.kv_head * group_size_ * head_dim, query_stride, head_dim,
                    group_size_, g.rows.count, g.rows.position, scoring.window, scoring.softcap,
                    g.first_segment + index, partials});
  };
  const auto shared_partials = [&](const Group& g, int index) {
    return &partials_[g.first_partial + size_t(index) * g.rows.count * group_size_ * stride];
  };

  runtime_.pool.run(int(segments_.size()), [&](int task, int) {
    const Group& g = groups_[segments_[task].group];
    attend(g, segments_[task].index, shared_partials(g, segments_[task].index));
  });

  runtime_.pool.run(int(groups_.size()), [&](int task, int thread) {
    const Group& g = groups_[task];
    const int count = g.rows.count * group_size_;
    float* totals = &scratch_[thread * (scratch_.size() / runtime_.pool.threads())];
    for (int query = 0; query < count; query++)
      totals[query * stride + width_ + kPartialSum] = 0;
    for (int index = 0; index < g.segments; index++) {
      float* partials = segments_.empty() ? totals + count * stride : shared_partials(g, index);
      if (segments_.empty())
        attend(g, index, partials);
      for (int query = 0; query < count; query++)
        kernels.merge(totals + query * stride, partials + query * stride, width_);
    }
    for (int query = 0; query < count; query++) {
      const float* total = totals + query * stride;
      const int head = g.kv_head * group_size_ + query % group_size_;
      const float sink = scoring.sinks ? std::exp(scoring.sinks[head] - total[width_ + kPartialMax]) : 0;
      const float inverse = 1 / (total[width_ + kPartialSum] + sink);
      float* to = out + (g.rows.first + query / group_size_) * out_stride + head * head_dim;
      for (int d = 0; d < head_dim; d++)
        to[d] = total[d] * inverse;
    }
  });
}

} // namespace tsllm
