// Multi-head latent attention, with the up projections absorbed: each query is taken into the latent's space, and each
// head's sum of latents is taken out of it. No key or value is ever expanded, in a prompt either, since a row's bits
// may not depend on how the prompt is cut into steps.
#include <cstring>

#include "model/blocks/block.h"
#include "model/kv_cache.h"
#include "model/segments.h"
#include "weights/head_products.h"

namespace tsllm {
namespace {

const tsllm_latent_attention& checked(const Context& c, const tsllm_latent_attention& a) {
  require(a.cache, "attention lacks its cache");
  for (const int size : {a.rank, a.rope_dim, a.nope_dim, a.value_dim})
    require(size > 0 && size <= kMostLatent, "the sizes of latent attention must be between 1 and 2048");
  const int width = round_up(a.rank, kBlock) + round_up(a.rope_dim, kBlock);
  require(width <= kMostLatent, "a latent and its rotary key have at most 2048 numbers");
  require(a.cache->config.kv_heads == 1 && 2 * a.cache->config.head_dim == width,
          "a latent's cache has one KV head of half its size");
  require(a.rope >= 0 && a.rope < int(c.ropes.size()), "no such rope");
  require(2 * c.ropes[a.rope].pairs() == a.rope_dim && c.ropes[a.rope].distance == a.rope_dim / 2,
          "a latent's rope must turn all of its rotary key");
  require(bool(a.query) == bool(a.out), "attention has both queries and an output, or neither");
  require(a.growth == 0 || a.growth_period > 0, "queries that grow need a period");
  return a;
}

class LatentAttention : public Block {
public:
  LatentAttention(Context& c, const tsllm_latent_attention& a)
      : Block(c), wiring_(c, a.wiring), cache_(*checked(c, a).cache), scoring_{a.layer, a.group},
        rope_(c.ropes[a.rope]), heads_(cache_.config.heads), nope_dim_(a.nope_dim), rope_dim_(a.rope_dim),
        value_dim_(a.value_dim), rank_(round_up(a.rank, kBlock)), width_(rank_ + round_up(rope_dim_, kBlock)),
        query_down_(optional_weights(a.query ? a.query_down : nullptr, kAnySize, c.hidden)),
        query_(
            optional_weights(a.query, heads_ * (nope_dim_ + rope_dim_), query_down_ ? query_down_->outputs : c.hidden)),
        latent_(optional_weights(a.latent, a.rank + rope_dim_, c.hidden)),
        out_(optional_weights(a.out, c.hidden, heads_ * value_dim_)),
        key_up_{required_weights(a.key_up, heads_ * rank_, nope_dim_), heads_, true},
        value_up_{required_weights(a.value_up, heads_ * round_up(value_dim_, kPanel), a.rank), heads_, false},
        query_norm_(query_down_ ? a.query_norm : tsllm_norm{}, query_ ? query_->inputs : 0),
        latent_norm_(a.latent_norm, a.rank), interleaved_(a.interleaved), scale_(a.scale), growth_(a.growth),
        growth_period_(a.growth_period) {}

  bool remembers() const override { return latent_; }
  void check() const override { cache_.check(context_.batch, scoring_); }

  void run() override {
    Input input = wiring_.input(context_);
    Product query = into_scratch(input, query_down_ ? query_down_ : query_);
    const Product latent = into_scratch(input, latent_);
    multiply(input, {query, latent});
    if (latent_)
      each_row([&](int row) { cache(row, latent.out[row]); });
    if (!query_)
      return;
    if (query_down_) {
      Input lowered = query_norm_.input(context_, query.out);
      query = into_scratch(lowered, query_);
      multiply(lowered, {query});
    }
    wiring_.finish(context_, *out_, attend(query.out));
  }

private:
  // Queries of one sequence that a task takes together.
  struct Group {
    LatentQueries queries;
    const int32_t* table;
  };

  LatentLayer layer() const {
    const KvHead head = cache_.head(scoring_.layer, 0);
    return {head.base, head.block_stride, head.format, rank_, width_ - rank_};
  }

  // The result has each pair's first numbers and then their second, and is padded.
  void rotate(float* out, const float* x, int row) const {
    const int pairs = rope_dim_ / 2;
    if (interleaved_)
      for (int i = 0; i < pairs; i++)
        out[i] = x[2 * i], out[pairs + i] = x[2 * i + 1];
    else
      std::copy_n(x, rope_dim_, out);
    std::fill(out + rope_dim_, out + width_ - rank_, 0.0f);
    kernels_.rotate(out, pairs, pairs, rope_.cos_sin[row]);
  }

  void cache(int row, const float* projected) const {
    alignas(kLine) float own[kMostLatent];
    latent_norm_.apply(kernels_, own, projected);
    std::fill(own + latent_norm_.size, own + rank_, 0.0f);
    rotate(own + rank_, projected + latent_norm_.size, row);
    const Row& token = context_.batch.rows[row];
    const int block = context_.batch.spans[token.span].table(scoring_.group)[token.position / kKvBlock];
    kernels_.latent.write(layer(), block, token.position % kKvBlock, own);
  }

  // A query in the latent's space is several times its own size, so rows go in waves that stay in the caches. A wave
  // has whole tiles of any product, and enough groups for all threads.
  int wave_rows() const {
    constexpr int kWholeTiles = 48;
    const int tiles = ceil_div(kGroupsPerThread * runtime_.pool.threads() * kLatentQueries, kWholeTiles * heads_);
    return std::min({rows(), kMostChunkRows, tiles * kWholeTiles});
  }

  // Returns the heads' values, side by side.
  Buffer attend(Buffer queries) {
    const Batch& batch = context_.batch;
    const int wave = wave_rows(), value_step = value_up_.panels() * kPanel;
    const Buffer values = take(heads_ * value_step);
    const HeadRows absorbed = {Buffer::take(runtime_.scratch, wave, heads_ * width_), width_};
    const HeadProducts keys(key_up_, batch, wave), sums(value_up_, batch, wave);
    const int most_groups = wave * heads_ / kLatentQueries + std::min(wave, int(batch.spans.size()));
    float* packed = runtime_.scratch.take<float>(most_groups * packed_latent_floats(width_));
    SegmentPlan segments(runtime_, rank_, kLatentQueries);
    segments.reserve();
    for (int first = 0; first < rows(); first += wave) {
      const int count = std::min(wave, rows() - first);
      const HeadRows own = {{queries[first], queries.stride}, nope_dim_ + rope_dim_};
      keys.run(first, count, own, absorbed);
      form_groups(first, count, absorbed);
      pack(first, own, absorbed, packed);
      attend_in_place(segments, packed);
      sums.run(first, count, absorbed, {{values[first], values.stride}, value_step});
    }
    if (value_step != value_dim_)
      each_row([&](int row) {
        for (int head = 1; head < heads_; head++)
          std::memmove(values[row] + head * value_dim_, values[row] + head * value_step, value_dim_ * sizeof(float));
      });
    return values;
  }

  void form_groups(int first, int count, HeadRows absorbed) {
    const Batch& batch = context_.batch;
    groups_.clear();
    starts_.clear();
    for (int row = 0; row < count; row++) {
      const Row& token = batch.rows[first + row];
      const bool is_new_span = row == 0 || batch.rows[first + row - 1].span != token.span;
      const float scale = scale_ * (growth_ ? 1 + growth_ * std::log1p(float(token.position / growth_period_)) : 1);
      for (int head = 0; head < heads_; head++) {
        if ((is_new_span && head == 0) || groups_.back().queries.count == kLatentQueries) {
          groups_.push_back({{}, batch.spans[token.span].table(scoring_.group)});
          starts_.push_back(row * heads_ + head);
        }
        LatentQueries& q = groups_.back().queries;
        q.rows[q.count] = absorbed.at(row, head), q.scales[q.count] = scale, q.positions[q.count] = token.position;
        q.count++;
      }
    }
  }

  void pack(int first, HeadRows queries, HeadRows absorbed, float* packed) const {
    runtime_.pool.run(int(groups_.size()), [&](int group, int) {
      const LatentQueries& own = groups_[group].queries;
      for (int index = starts_[group]; index < starts_[group] + own.count; index++) {
        const int row = index / heads_, head = index % heads_;
        rotate(absorbed.at(row, head) + rank_, queries.at(row, head) + nope_dim_, first + row);
      }
      kernels_.latent.pack(layer(), own, packed + group * packed_latent_floats(width_));
    });
  }

  // Each query's row becomes its weighted sum of latents.
  void attend_in_place(SegmentPlan& segments, const float* packed) const {
    const LatentLayer cached = layer();
    segments.clear();
    for (const Group& g : groups_)
      segments.add(g.queries.count, g.queries.positions[g.queries.count - 1] / kSegment + 1);
    segments.run(
        [&](int group, int segment, float* partials) {
          const Group& g = groups_[group];
          kernels_.latent.attend(
              {cached, g.table, &g.queries, packed + group * packed_latent_floats(width_), segment, partials});
        },
        [&](int group, const float* totals) {
          const LatentQueries& own = groups_[group].queries;
          for (int i = 0; i < own.count; i++)
            kernels_.latent.finish(cached, totals + i * (rank_ + kPartialExtra), own.rows[i]);
        });
  }

  Wiring wiring_;
  KvCache& cache_;
  Scoring scoring_;
  const Rope& rope_;
  int heads_, nope_dim_, rope_dim_, value_dim_;
  int rank_, width_; // of a latent, and with its rotary key; both padded
  const PackedWeights *query_down_, *query_, *latent_, *out_;
  HeadMatrices key_up_, value_up_;
  Norm query_norm_, latent_norm_;
  bool interleaved_;
  float scale_, growth_;
  int growth_period_;
  std::vector<Group> groups_; // of a wave
  std::vector<int> starts_;   // of each group, among the wave's queries
};

} // namespace

std::unique_ptr<Block> make_block(Context& c, const tsllm_latent_attention& a) {
  return std::make_unique<LatentAttention>(c, a);
}

} // namespace tsllm
