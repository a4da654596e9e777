// A task copies one segment of a row's chosen keys and values into blocks of its own, where the usual kernel attends to
// them. So every format of the KV cache and every instruction set works, and a row's sums depend on its choice alone.
#include "model/sparse_attention.h"

#include <cstring>
#include <numeric>

namespace tsllm {
namespace {

constexpr int kSegmentBlocks = kSegment / kKvBlock;

template <size_t Bytes> void copy_columns(uint8_t* to, const uint8_t* from, int rows, size_t stride) {
  for (size_t at = 0; at < rows * stride; at += stride)
    std::memcpy(to + at, from + at, Bytes);
}

// Copies an even number of slots from one of a head's blocks to another. weights/layout.h has their layout.
void copy_slots(const KvHead& kv, uint8_t* to, int to_slot, const uint8_t* from, int from_slot, int count) {
  const size_t item = kv.format == TSLLM_F32 ? 4 : kv.format == TSLLM_INT8 ? 1 : 2, slot_bytes = kv.width * item;
  const int together = is_integer_kv(kv.format) ? 2 : 1; // dimensions of a key
  const size_t unit = together * item, bytes = count * unit;
  const auto copy_keys = bytes == 4    ? copy_columns<4>
                         : bytes == 8  ? copy_columns<8>
                         : bytes == 16 ? copy_columns<16>
                         : bytes == 32 ? copy_columns<32>
                                       : copy_columns<64>;
  copy_keys(to + to_slot * unit, from + from_slot * unit, kv.width / together, kKvBlock * unit);
  const auto copy = [&](size_t start, size_t each) {
    std::memcpy(to + start + to_slot * each, from + start + from_slot * each, count * each);
  };
  copy(kKvBlock * slot_bytes, slot_bytes);
  for (int scales = 0; scales < 2 && is_integer_kv(kv.format); scales++)
    copy(kKvBlock * (2 * slot_bytes + scales * sizeof(float)), sizeof(float));
}

class SparseAttention {
public:
  SparseAttention(const KvCache& cache, const Batch& batch, const Scoring& scoring, const Selection& selection)
      : cache_(cache), runtime_(cache.runtime), batch_(batch), scoring_(scoring), selection_(selection),
        kv_heads_(cache.config.kv_heads), heads_per_kv_(cache.config.heads / kv_heads_),
        head_dim_(cache.config.head_dim), width_(cache.head(0, 0).width), stride_(width_ + kPartialExtra),
        budget_(selection.top_groups * selection.group_size),
        segments_(ceil_div(budget_ + selection.group_size - 1, kSegment)),
        block_bytes_(kv_piece_bytes(cache.config.format, width_)) {
    std::iota(table_, table_ + kSegmentBlocks, 0);
  }

  // The rows go in waves of one for each thread, which bounds the partial sums that wait to be merged.
  void run(const std::vector<int>& rows, Buffer queries, Buffer out) const {
    const int threads = runtime_.pool.threads(), size = int(rows.size());
    const size_t floats = size_t(heads_per_kv_) * stride_, gathered_bytes = kSegmentBlocks * block_bytes_;
    float* partials = runtime_.scratch.take<float>(std::min(threads, size) * kv_heads_ * segments_ * floats);
    uint8_t* gathered = runtime_.scratch.take<uint8_t>(threads * gathered_bytes);
    for (int first = 0; first < size; first += threads) {
      const int heads = std::min(threads, size - first) * kv_heads_;
      runtime_.pool.run(heads * segments_, [&](int task, int thread) {
        const int head = task / segments_, row = rows[first + head / kv_heads_];
        attend(row, head % kv_heads_, task % segments_, queries[row], gathered + thread * gathered_bytes,
               partials + task * floats);
      });
      runtime_.pool.run(heads, [&](int head, int) {
        const int row = rows[first + head / kv_heads_];
        finish(row, partials + head * segments_ * floats, out[row] + head % kv_heads_ * heads_per_kv_ * head_dim_);
      });
    }
  }

private:
  int keys_seen(int row) const { return budget_ + (batch_.rows[row].position + 1) % selection_.group_size; }

  void attend(int row, int kv_head, int segment, const float* queries, uint8_t* gathered, float* partials) const {
    const int count = std::min(kSegment, keys_seen(row) - segment * kSegment);
    if (count <= 0)
      return;
    KvHead kv = cache_.head(scoring_.layer, kv_head);
    gather(kv, row, segment * kSegment, count, gathered);
    kv.base = gathered;
    kv.block_stride = block_bytes_;
    runtime_.kernels.attend({kv, table_, queries + kv_head * heads_per_kv_ * head_dim_, 0, head_dim_, heads_per_kv_, 1,
                             count - 1, 0, scoring_.softcap, 0, partials, nullptr});
  }

  void gather(const KvHead& kv, int row, int first, int count, uint8_t* gathered) const {
    const int size = selection_.group_size, own_group = (batch_.rows[row].position + 1) / size;
    const int32_t* table = batch_.spans[batch_.rows[row].span].table(scoring_.group);
    const int* groups = selection_.groups + size_t(row) * selection_.top_groups;
    if (count % kKvBlock) // the kernel multiplies a masked value by zero, so it must be finite
      std::memset(gathered + count / kKvBlock * block_bytes_, 0, block_bytes_);
    for (int at = 0; at < count; at += size) {
      const int position = (first + at < budget_ ? groups[(first + at) / size] : own_group) * size;
      copy_slots(kv, gathered + at / kKvBlock * block_bytes_, at % kKvBlock,
                 kv.base + table[position / kKvBlock] * kv.block_stride, position % kKvBlock, size);
    }
  }

  void finish(int row, float* partials, float* out) const {
    for (int head = 0; head < heads_per_kv_; head++) {
      float* total = partials + head * stride_;
      for (int segment = 1; segment < ceil_div(keys_seen(row), kSegment); segment++)
        runtime_.kernels.merge(total, total + size_t(segment) * heads_per_kv_ * stride_, width_);
      runtime_.kernels.normalize(out + head * head_dim_, total, nullptr, head_dim_, 0, 1 / total[width_ + kPartialSum],
                                 false);
    }
  }

  const KvCache& cache_;
  const Runtime runtime_;
  const Batch& batch_;
  const Scoring& scoring_;
  const Selection& selection_;
  int kv_heads_, heads_per_kv_, head_dim_, width_, stride_, budget_, segments_;
  size_t block_bytes_;
  int32_t table_[kSegmentBlocks];
};

} // namespace

void attend_sparsely(KvCache& cache, const Batch& batch, const Scoring& scoring, const Selection& selection,
                     Buffer queries, Buffer out) {
  Batch dense; // of which the cache reads only the spans
  std::vector<int> sparse_rows;
  for (const Span& span : batch.spans) {
    const int count = selection.dense_rows(span);
    if (count)
      dense.spans.emplace_back(span).count = count;
    for (int offset = count; offset < span.count; offset++)
      sparse_rows.push_back(span.first + offset);
  }
  if (!dense.spans.empty())
    cache.attend(dense, scoring, queries, out);
  if (!sparse_rows.empty())
    SparseAttention(cache, batch, scoring, selection).run(sparse_rows, queries, out);
}

} // namespace tsllm
