#include "model/blocks/indexer.h"

#include <cstring>
#include <functional>

#include "model/blocks/filter_taps.h"

namespace tsllm {
namespace {

constexpr int kIndexTileRows = 8; // tsllm/runners/cpu/footprint.py counts the memory that this leads to
constexpr int kGroupsAtOnce = 64; // their keys stay in the first-level cache while a tile's rows pass

const tsllm_indexer& checked_indexer(const tsllm_attention& a) {
  const tsllm_indexer& i = a.indexer;
  require(i.heads > 0 && i.heads <= 128 && i.head_dim > 0 && i.head_dim <= 1024,
          "an indexer has up to 128 heads of up to 1024");
  require(i.group_size > 1 && kKvBlock % i.group_size == 0, "an indexer's groups have 2, 4, 8 or 16 tokens");
  require(i.top_groups > 0 && i.top_groups <= (1 << 16) / i.group_size, "an indexer chooses up to 2^16 tokens");
  require(i.cache && a.cache && i.blocks == a.cache->config.blocks,
          "an indexer has a block for each of the KV cache's");
  require(!a.window && !a.looks_ahead && !a.radius && !a.sinks.data && !a.position_bias.data,
          "sparse attention is causal, and has no window, sinks or bias");
  return i;
}

// Scores are never negative, so their bits order them. The earlier group wins a tie, and so the best groups are the
// same however the keys are divided among tasks. No rank is 0.
uint64_t rank_of(float score, int group) {
  uint32_t bits;
  std::memcpy(&bits, &score, sizeof bits);
  return uint64_t(bits) << 32 | ~uint32_t(group);
}

// The `count` highest of any number of ranks, in room for twice as many.
class BestRanks {
public:
  BestRanks() = default;
  BestRanks(uint64_t* room, int count) : ranks_(room), count_(count) {}

  void offer(uint64_t rank) {
    ranks_[size_] = rank;
    size_ += rank > least_;
    if (size_ == 2 * count_)
      drop_the_rest();
  }

  // In no order, and filled up with zeros.
  void copy_to(uint64_t* out) {
    drop_the_rest();
    std::fill(std::copy_n(ranks_, size_, out), out + count_, 0);
  }

private:
  void drop_the_rest() {
    if (size_ <= count_)
      return;
    std::nth_element(ranks_, ranks_ + count_ - 1, ranks_ + size_, std::greater<>());
    size_ = count_;
    least_ = ranks_[count_ - 1];
  }

  uint64_t *ranks_ = nullptr, least_ = 0;
  int count_ = 0, size_ = 0;
};

} // namespace

std::unique_ptr<Indexer> Indexer::of(Context& c, const tsllm_attention& a, const Rope* rope) {
  return a.indexer.query ? std::make_unique<Indexer>(c, a, rope) : nullptr;
}

Indexer::Indexer(Context& c, const tsllm_attention& a, const Rope* rope)
    : context_(c), runtime_(c.runtime), heads_(checked_indexer(a).heads), head_dim_(a.indexer.head_dim),
      width_(round_up(head_dim_, 16)), group_size_(a.indexer.group_size), top_groups_(a.indexer.top_groups),
      table_(a.group), query_(required_weights(a.indexer.query, heads_ * head_dim_, c.hidden)),
      key_(required_weights(a.indexer.key, head_dim_, c.hidden)), query_norm_(a.indexer.query_norm, head_dim_),
      key_norm_(a.indexer.key_norm, head_dim_), rope_(rope), cache_(a.indexer.cache) {
  require(!rope || rope->distance + rope->pairs() <= head_dim_, "a rope is wider than an indexer's head");
  if (!a.key)
    return;
  // At a group's last token, this filter gives the mean of the group's keys, and then its first token's cosines and
  // sines. So an unfinished group is a recurrent state, and takes no room in the cache.
  const auto tap = [&](int channel, int age) {
    return channel < head_dim_ ? 1.0f / group_size_ : age == group_size_ - 1;
  };
  pooling_.reset(new Filter(filter_with_taps(c, head_dim_ + (rope ? 2 * rope->pairs() : 0), group_size_, tap)));
}

void Indexer::check() const {
  if (pooling_)
    pooling_->check();
}

float* Indexer::group_key(int row, int group) const {
  const Batch& batch = context_.batch;
  const int position = group * group_size_,
            block = batch.spans[batch.rows[row].span].table(table_)[position / kKvBlock];
  return cache_ + (size_t(block) * kKvBlock + position % kKvBlock) / group_size_ * width_;
}

void Indexer::cache_keys(Input& input) const {
  const int turns = rope_ ? 2 * rope_->pairs() : 0, channels = head_dim_ + turns;
  const Buffer own = Buffer::take(runtime_.scratch, input.rows, channels);
  const Buffer pooled = Buffer::take(runtime_.scratch, input.rows, channels);
  multiply(input, {{&key_, own}});
  for_each_row(runtime_.pool, input.rows, [&](int row) {
    if (rope_)
      std::copy_n(rope_->cos_sin[row], turns, own[row] + head_dim_);
    std::fill(own[row] + channels, own[row] + round_up(channels, kBlock), 0.0f);
  });
  pooling_->run(own, pooled, false, [](auto...) {});
  for_each_row(runtime_.pool, input.rows, [&](int row) {
    if ((context_.batch.rows[row].position + 1) % group_size_)
      return;
    key_norm_.apply(runtime_.kernels, pooled[row], pooled[row]);
    if (rope_)
      runtime_.kernels.rotate(pooled[row], rope_->pairs(), rope_->distance, pooled[row] + head_dim_);
    float* key = group_key(row, complete_groups(row) - 1);
    std::fill(std::copy_n(pooled[row], head_dim_, key), key + width_, 0.0f);
  });
}

// Of the rows that have more groups than they may choose.
std::vector<Indexer::Tile> Indexer::plan() const {
  std::vector<Tile> tiles;
  const Selection selection = {group_size_, top_groups_, nullptr};
  for (const Span& span : context_.batch.spans)
    for (int offset = selection.dense_rows(span); offset < span.count; offset += kIndexTileRows)
      tiles.push_back({span.first + offset, std::min(kIndexTileRows, span.count - offset)});
  return tiles;
}

// With their heads and sizes padded as the kernel takes them.
Buffer Indexer::queries(Input& input) const {
  const Product projected = into_scratch(input, &query_);
  multiply(input, {projected});
  const int floats = round_up(heads_, kIndexHeads) * width_;
  const Buffer padded = Buffer::take(runtime_.scratch, input.rows, floats);
  for_each_row(runtime_.pool, input.rows, [&](int row) {
    std::fill_n(padded[row], floats, 0.0f);
    for (int head = 0; head < heads_; head++) {
      float* query = padded[row] + head * width_;
      query_norm_.apply(runtime_.kernels, query, projected.out[row] + head * head_dim_);
      if (rope_)
        runtime_.kernels.rotate(query, rope_->pairs(), rope_->distance, rope_->cos_sin[row]);
    }
  });
  return padded;
}

// Finds each row's best groups among one piece of the keys. `found` is the tile's: [rows][pieces][top_groups].
void Indexer::rank(const Tile& tile, Buffer queries, int piece, int pieces, uint64_t* work, uint64_t* found) const {
  BestRanks best[kIndexTileRows];
  for (int i = 0; i < tile.rows; i++)
    best[i] = {work + i * 2 * top_groups_, top_groups_};
  const int groups = complete_groups(tile.first_row + tile.rows - 1);
  const int64_t runs = ceil_div(groups, kGroupsAtOnce);
  for (int run = int(runs * piece / pieces); run < runs * (piece + 1) / pieces; run++) {
    const int first = run * kGroupsAtOnce;
    const float* keys[kGroupsAtOnce];
    for (int i = 0; i < kGroupsAtOnce; i++)
      keys[i] = group_key(tile.first_row, std::min(first + i, groups - 1));
    for (int i = 0; i < tile.rows; i++) {
      const int row = tile.first_row + i, count = std::min(kGroupsAtOnce, complete_groups(row) - first);
      float scores[kGroupsAtOnce];
      runtime_.kernels.score_groups(queries[row], round_up(heads_, kIndexHeads), width_, keys, count, scores);
      for (int group = 0; group < count; group++)
        best[i].offer(rank_of(scores[group], first + group));
    }
  }
  for (int i = 0; i < tile.rows; i++)
    best[i].copy_to(found + (size_t(i) * pieces + piece) * top_groups_);
}

Selection Indexer::select(Input& input) const {
  const std::vector<Tile> tiles = plan();
  if (tiles.empty())
    return {group_size_, top_groups_, nullptr};
  const Buffer own = queries(input);
  // Where tiles are fewer than threads, as in decoding, their keys are cut into pieces.
  const int threads = runtime_.pool.threads(), pieces = std::max(1, threads / int(tiles.size()));
  const size_t work_ranks = size_t(kIndexTileRows) * 2 * top_groups_, row_ranks = size_t(pieces) * top_groups_;
  const size_t found_rows = pieces > 1 ? tiles.size() * kIndexTileRows : input.rows;
  uint64_t* work = runtime_.scratch.take<uint64_t>(threads * work_ranks);
  uint64_t* found = runtime_.scratch.take<uint64_t>(found_rows * row_ranks);
  const auto found_of = [&](int tile) {
    return found + (pieces > 1 ? tile * kIndexTileRows : tiles[tile].first_row) * row_ranks;
  };
  runtime_.pool.run(int(tiles.size()) * pieces, [&](int task, int thread) {
    rank(tiles[task / pieces], own, task % pieces, pieces, work + thread * work_ranks, found_of(task / pieces));
  });
  int* chosen = runtime_.scratch.take<int>(size_t(input.rows) * top_groups_);
  runtime_.pool.run(int(tiles.size()), [&](int tile, int) {
    for (int i = 0; i < tiles[tile].rows; i++) {
      uint64_t* ranks = found_of(tile) + i * row_ranks;
      if (pieces > 1)
        std::nth_element(ranks, ranks + top_groups_, ranks + row_ranks, std::greater<>());
      int* groups = chosen + size_t(tiles[tile].first_row + i) * top_groups_;
      std::transform(ranks, ranks + top_groups_, groups, [](uint64_t rank) { return int(~uint32_t(rank)); });
      std::sort(groups, groups + top_groups_);
    }
  });
  return {group_size_, top_groups_, chosen};
}

} // namespace tsllm
