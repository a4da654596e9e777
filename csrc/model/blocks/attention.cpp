#include "model/blocks/block.h"
#include "model/blocks/indexer.h"
#include "model/kv_cache.h"

namespace tsllm {
namespace {

KvCache& required_cache(KvCache* cache) {
  require(cache, "attention lacks its cache");
  return *cache;
}

// A copy of tsllm_attention's position_bias, with room after it for the kernels to read whole blocks of keys.
class PositionBias {
public:
  PositionBias(const tsllm_vector& given, int heads) {
    if (!given.data)
      return;
    require(given.size > 0 && given.size % heads == 0 && given.size / heads % 2, "a position bias has the wrong size");
    width_ = given.size / heads;
    values_.assign(given.data, given.data + given.size);
    values_.resize(given.size + kKvBlock);
  }

  void add_to(Scoring& scoring) const {
    scoring.bias = width_ ? values_.data() + width_ / 2 : nullptr;
    scoring.bias_stride = width_;
  }
  void check(const Batch& batch) const {
    for (const Span& span : batch.spans)
      require(!width_ || span.position + span.count - 1 <= width_ / 2, "a position has no bias");
  }

private:
  std::vector<float> values_;
  int width_ = 0;
};

class Attention : public Block {
public:
  Attention(Context& c, const tsllm_attention& a)
      : Block(c), wiring_(c, a.wiring), cache_(required_cache(a.cache)), head_dim_(cache_.config.head_dim),
        query_width_(cache_.config.heads * head_dim_), kv_width_(cache_.config.kv_heads * head_dim_),
        query_(optional_weights(a.query, query_width_, c.hidden)), key_(optional_weights(a.key, kv_width_, c.hidden)),
        value_(optional_weights(a.value, kv_width_, c.hidden)), gate_(optional_weights(a.gate, kAnySize, c.hidden)),
        out_(optional_weights(a.out, c.hidden, query_width_)), query_norm_(head_norm(a.query_norm, query_width_)),
        key_norm_(head_norm(a.key_norm, kv_width_)), value_norm_(head_norm(a.value_norm, kv_width_)),
        sinks_(a.sinks, cache_.config.heads), bias_(a.position_bias, cache_.config.heads),
        scoring_{a.layer, a.group, a.window, a.softcap, sinks_.data(), bool(a.looks_ahead)}, scale_(a.scale),
        growth_(a.growth), growth_period_(a.growth_period), radius_(a.radius) {
    require(bool(query_) == bool(out_), "attention has both queries and an output, or neither");
    require(!gate_ || gate_->outputs == query_width_ || gate_->outputs == cache_.config.heads,
            "attention has a gate for each channel or for each head");
    require(a.rope >= -1 && a.rope < int(c.ropes.size()), "no such rope");
    rope_ = a.rope < 0 ? nullptr : &c.ropes[a.rope];
    require(!rope_ || rope_->distance + rope_->pairs() <= head_dim_, "a rope is wider than a head");
    require(growth_ == 0 || growth_period_ > 0, "queries that grow need a period");
    require(!radius_ || (radius_ > 0 && radius_ < 1 << 30 && a.looks_ahead && !a.window),
            "a radius is for attention that looks ahead and has no window");
    if (radius_)
      scoring_.window = radius_ + 1;
    bias_.add_to(scoring_);
    indexer_ = Indexer::of(c, a, rope_);
  }

  bool remembers() const override { return key_; }
  void check() const override {
    cache_.check(context_.batch, scoring_);
    bias_.check(context_.batch);
    if (indexer_)
      indexer_->check();
  }

  void run() override {
    Input input = wiring_.input(context_);
    const Product query = into_scratch(input, query_), key = into_scratch(input, key_);
    const Product value = into_scratch(input, value_), gate = into_scratch(input, gate_);
    multiply(input, {query, key, value, gate});
    const Buffer values = key_ && !value_ ? take(kv_width_) : value.out;
    const int parts = row_parts(), heads = cache_.config.heads / parts, kv_heads = cache_.config.kv_heads / parts;
    for_each_part(runtime_.pool, rows(), parts, [&](int row, int begin, int end) {
      if (query_) {
        float* queries = query.out[row] + begin * heads * head_dim_;
        prepare(queries, (end - begin) * heads * head_dim_, query_norm_, query_scale(row), row);
        cache_.prepare_queries(queries, (end - begin) * heads);
      }
      if (key_)
        cache(row, begin * kv_heads, end * kv_heads, key.out[row], values[row]);
    });
    if (key_ && indexer_)
      indexer_->cache_keys(input);
    if (!query_)
      return;
    const Buffer attended = take(query_width_);
    if (radius_)
      limit_horizons();
    if (indexer_)
      attend_sparsely(cache_, context_.batch, scoring_, indexer_->select(input), query.out, attended);
    else
      cache_.attend(context_.batch, scoring_, query.out, attended);
    if (gate_)
      each_row([&](int row) { apply_gate(attended[row], gate.out[row]); });
    wiring_.finish(context_, *out_, attended);
  }

private:
  void apply_gate(float* attended, const float* gate) const {
    if (gate_->outputs == query_width_)
      return kernels_.apply_gate(attended, gate, query_width_, Gating::kSigmoid);
    for (int head = 0; head < gate_->outputs; head++, attended += head_dim_) {
      const float open = 1 / (1 + std::exp(-gate[head]));
      for (int i = 0; i < head_dim_; i++)
        attended[i] *= open;
    }
  }

  Norm head_norm(const tsllm_norm& norm, int width) const {
    return {norm, norm.weight.data && norm.weight.size == head_dim_ ? head_dim_ : width};
  }

  // The window hides the keys that are too far behind, and these horizons those that are too far ahead.
  void limit_horizons() {
    horizons_.clear();
    for (const Row& row : context_.batch.rows)
      horizons_.push_back(row.position + std::min(row.detail.horizon - row.position, radius_));
    scoring_.horizons = horizons_.data();
  }

  // A KV head and its queries are prepared apart from the others, unless a norm spans the heads.
  int row_parts() const {
    for (const Norm* norm : {&query_norm_, &key_norm_, &value_norm_})
      if (norm->weight.data() && norm->size != head_dim_)
        return 1;
    return cache_.config.kv_heads;
  }

  float query_scale(int row) const {
    if (growth_ == 0)
      return scale_;
    return scale_ * (1 + growth_ * std::log1p(float(context_.batch.rows[row].position / growth_period_)));
  }

  void normalize(float* out, const float* heads, int width, const Norm& norm, float scale) const {
    if (norm.weight.data())
      for (int at = 0; at < width; at += norm.size)
        norm.apply(kernels_, out + at, heads + at, scale);
    else if (scale != 1 || out != heads)
      kernels_.normalize(out, heads, nullptr, width, 0, scale, false);
  }

  void prepare(float* heads, int width, const Norm& norm, float scale, int row) const {
    normalize(heads, heads, width, norm, scale);
    for (int at = 0; rope_ && at < width; at += head_dim_)
      kernels_.rotate(heads + at, rope_->pairs(), rope_->distance, rope_->cos_sin[row]);
  }

  void cache(int row, int begin, int end, float* keys, float* values) const {
    const int at = begin * head_dim_, width = (end - begin) * head_dim_;
    normalize(values + at, (value_ ? values : keys) + at, width, value_norm_, 1);
    prepare(keys + at, width, key_norm_, 1, row);
    for (int head = begin; head < end; head++)
      cache_.write(context_.batch, scoring_, row, head, keys + head * head_dim_, values + head * head_dim_);
  }

  Wiring wiring_;
  KvCache& cache_;
  int head_dim_, query_width_, kv_width_;
  const PackedWeights *query_, *key_, *value_, *gate_, *out_;
  Norm query_norm_, key_norm_, value_norm_;
  Vector sinks_;
  PositionBias bias_;
  Scoring scoring_;
  float scale_, growth_;
  int growth_period_, radius_;
  std::vector<int> horizons_;
  const Rope* rope_;
  std::unique_ptr<Indexer> indexer_;
};

} // namespace

std::unique_ptr<Block> make_block(Context& c, const tsllm_attention& a) { return std::make_unique<Attention>(c, a); }

} // namespace tsllm
