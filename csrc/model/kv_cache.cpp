#include "model/kv_cache.h"

#include <algorithm>
#include <cmath>

namespace tsllm {

// Each segment that is fetched serves this many. tsllm/runners/cpu/footprint.py counts the memory that it leads to.
constexpr int kQueriesPerGroup = 48;

static const tsllm_cache_config& checked(const tsllm_cache_config& c) {
  for (const int size : {c.layers, c.heads, c.kv_heads, c.head_dim})
    require(size > 0 && size <= 1 << 14, "the layers, the heads and their size must be between 1 and 2^14");
  require(c.heads % c.kv_heads == 0, "the heads must be a multiple of the KV heads");
  require(c.blocks > 0, "the KV cache needs at least one block");
  require(c.format == TSLLM_F32 || c.format == TSLLM_F16 || is_integer_kv(c.format), "no such format of KV cache");
  require(!is_integer_kv(c.format) || (c.head_dim >= 2 && c.head_dim <= kMostIntegerHead),
          "a KV cache of integers takes heads of size 2 to 1024");
  return c;
}

// A block holds all layers, so that memory is touched in the order that blocks are handed out. An
// odd number of pieces keeps one head's blocks from competing for the same cache sets.
KvCache::KvCache(Runtime runtime, const tsllm_cache_config& c, const KvCache* viewed)
    : runtime(runtime), config(checked(c)), heads_per_kv_(c.heads / c.kv_heads), width_(round_up(c.head_dim, 16)),
      stride_(width_ + kPartialExtra), tokens_per_group_(std::max(1, kQueriesPerGroup / heads_per_kv_)),
      piece_bytes_(kv_piece_bytes(c.format, width_)), block_stride_((c.layers * c.kv_heads | 1) * piece_bytes_),
      pages_(viewed ? 0 : c.blocks * block_stride_),
      blocks_(viewed ? viewed->blocks_ : pages_.take<uint8_t>(c.blocks * block_stride_)),
      segments_(runtime, width_, tokens_per_group_ * heads_per_kv_) {}

KvHead KvCache::head(int layer, int kv_head) const {
  return {blocks_ + (layer * config.kv_heads + kv_head) * piece_bytes_, block_stride_, width_, config.format};
}

static int first_seen(int position, int window) { return window ? std::max(0, position + 1 - window) : 0; }

void KvCache::check(const Batch& batch, const Scoring& s) const {
  require(s.layer >= 0 && s.layer < config.layers, "no such layer");
  require(s.window >= 0 && s.softcap >= 0, "a window or a soft cap cannot be negative");
  for (const Span& span : batch.spans) {
    const int begin = first_seen(span.position, s.window) / kKvBlock,
              end = ceil_div(span.position + span.count, kKvBlock);
    require(s.group >= 0 && s.group < span.num_tables && end <= span.table_size, "a span's block table is too short");
    const int32_t* table = span.table(s.group);
    bool outside = false;
    for (int i = begin; i < end; i++)
      outside |= uint32_t(table[i]) >= uint32_t(config.blocks);
    require(!outside, "a block id is outside the KV cache");
  }
}

void KvCache::write(const Batch& batch, const Scoring& s, int row, int kv_head, const float* key,
                    const float* value) const {
  const int position = batch.rows[row].position;
  const int block = batch.spans[batch.rows[row].span].table(s.group)[position / kKvBlock];
  runtime.kernels.write_kv(head(s.layer, kv_head), block, position % kKvBlock, key, value, config.head_dim);
}

void KvCache::prepare_queries(float* heads, int count) const {
  for (int head = 0; head < count && is_integer_kv(config.format); head++)
    runtime.kernels.pack_query(heads + head * config.head_dim, config.head_dim, config.format);
}

void KvCache::attend(const Batch& batch, const Scoring& scoring, Buffer queries, Buffer out) {
  plan(batch, scoring);
  const Call call = {scoring, queries, out};
  segments_.run([&](int group, int index, float* partials) { attend_segment(call, groups_[group], index, partials); },
                [&](int group, const float* totals) { finish(call, groups_[group], totals); });
}

// Heads come first, so that a thread's run of tasks keeps returning to the same keys.
void KvCache::plan(const Batch& batch, const Scoring& s) {
  groups_.clear();
  segments_.clear();
  const int* all_horizons = s.horizons ? s.horizons : batch.horizons.data();
  for (int kv_head = 0; kv_head < config.kv_heads; kv_head++)
    for (const Span& span : batch.spans)
      for (int token = 0; token < span.count; token += tokens_per_group_) {
        const int count = std::min(tokens_per_group_, span.count - token), position = span.position + token;
        const int first = first_seen(position, s.window) / kSegment;
        const int* horizons = s.looks_ahead ? all_horizons + span.first + token : nullptr;
        const int segments = (horizons ? horizons[count - 1] : position + count - 1) / kSegment + 1 - first;
        groups_.push_back({span.first + token, count, position, span.table(s.group), horizons, kv_head, first});
        segments_.add(count * heads_per_kv_, segments);
      }
}

void KvCache::attend_segment(const Call& call, const QueryGroup& g, int index, float* partials) const {
  const Scoring& s = call.scoring;
  runtime.kernels.attend({head(s.layer, g.kv_head), g.table,
                          call.queries[g.first_row] + g.kv_head * heads_per_kv_ * config.head_dim, call.queries.stride,
                          config.head_dim, heads_per_kv_, g.tokens, g.position, s.window, s.softcap,
                          g.first_segment + index, partials, g.horizons,
                          s.bias ? s.bias + g.kv_head * heads_per_kv_ * s.bias_stride : nullptr, s.bias_stride});
}

void KvCache::finish(const Call& call, const QueryGroup& g, const float* totals) const {
  const float* sinks = call.scoring.sinks;
  for (int query = 0; query < g.tokens * heads_per_kv_; query++) {
    const float* total = totals + query * stride_;
    const int head = g.kv_head * heads_per_kv_ + query % heads_per_kv_;
    const float sink = sinks ? std::exp(sinks[head] - total[width_ + kPartialMax]) : 0;
    float* to = call.out[g.first_row + query / heads_per_kv_] + head * config.head_dim;
    runtime.kernels.normalize(to, total, nullptr, config.head_dim, 0, 1 / (total[width_ + kPartialSum] + sink), false);
  }
}

} // namespace tsllm
