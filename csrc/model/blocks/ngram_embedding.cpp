// Hashed n-gram embeddings, which are gated into each residual stream.
#include "model/blocks/filter_taps.h"
#include "model/blocks/hyper_connections.h"
#include "weights/matrix.h"

namespace tsllm {
namespace {

// Finds a token's rows in the table.
class NgramHash {
public:
  static constexpr int kLongest = 16;

  NgramHash(const tsllm_ngram_embedding& n, int rows) : size(n.ngram_size), heads(n.heads), boundary_(n.boundary) {
    require(size >= 2 && size <= kLongest, "the longest n-gram has 2 to 16 tokens");
    require(heads > 0 && heads <= 1 << 10 && heads % (size - 1) == 0, "n-grams of each length have as many heads");
    require(n.multipliers && n.head_sizes && n.head_offsets, "an n-gram embedding lacks its hashes");
    multipliers_.assign(n.multipliers, n.multipliers + size);
    sizes_.assign(n.head_sizes, n.head_sizes + heads);
    offsets_.assign(n.head_offsets, n.head_offsets + heads);
    for (int head = 0; head < heads; head++)
      require(sizes_[head] > 0 && offsets_[head] >= 0 && sizes_[head] <= rows - offsets_[head],
              "a head's n-grams are outside their table");
  }

  // `recent` has the token and then those before it, each plus 1, and 0 before the sequence's start.
  int row(const float* recent, int head) const {
    uint64_t hash = 0;
    bool is_cut_off = false;
    for (int age = 0; age < 2 + head / (heads / (size - 1)); age++) {
      const int token = int(recent[age]) - 1;
      is_cut_off |= age > 0 && (token < 0 || token == boundary_);
      hash ^= uint64_t(is_cut_off ? boundary_ : token) * uint64_t(multipliers_[age]);
    }
    const int64_t rest = int64_t(hash) % sizes_[head];
    return int(offsets_[head] + (rest < 0 ? rest + sizes_[head] : rest));
  }

  const int size, heads;

private:
  int boundary_;
  std::vector<int64_t> multipliers_, sizes_, offsets_;
};

// The taps between a dilated filter's own are zero.
Filter dilated_filter(Context& c, const tsllm_filter& f, int channels, int dilation) {
  require(f.width > 0 && f.width <= 64 && dilation > 0 && dilation <= 64, "a filter has 1 to 64 taps");
  require(f.taps.data && f.taps.size == int64_t(channels) * f.width && !f.bias.data,
          "an n-gram embedding's filter has taps for each channel, and no bias");
  return filter_with_taps(c, channels, (f.width - 1) * dilation + 1, [&](int channel, int age) {
    return age % dilation ? 0 : f.taps.data[size_t(channel) * f.width + f.width - 1 - age / dilation];
  });
}

class NgramEmbedding : public Block {
public:
  NgramEmbedding(Context& c, const tsllm_ngram_embedding& n)
      : Block(c), width_(hyper_width(c)), table_(required_weights(n.table, kAnySize, kAnySize)),
        hash_(n, table_.outputs), key_(required_weights(n.key, width_, kAnySize)),
        value_(required_weights(n.value, c.hidden, key_.inputs)), key_norm_(c, n.key_norm),
        query_norm_(c, n.query_norm), filter_norm_(c, n.filter_norm),
        delay_(filter_with_taps(c, hash_.size, hash_.size, [](int channel, int age) { return channel == age; })),
        filter_(dilated_filter(c, n.filter, width_, n.dilation)) {
    require(key_.inputs == int64_t(hash_.heads) * table_.inputs, "a matrix has the wrong shape for its block");
  }

  bool remembers() const override { return true; }
  void check() const override { filter_.check(); }

  void run() override {
    Input embeddings(runtime_, context_.batch, look_up());
    const Product keys = into_scratch(embeddings, &key_), values = into_scratch(embeddings, &value_);
    multiply(embeddings, {keys, values});
    const Buffer x = context_.hyper.rows, normed = take(width_), filtered = keys.out;
    for_each_part(runtime_.pool, rows(), context_.hyper.count, [&](int row, int begin, int end) {
      for (int stream = begin, at = begin * context_.hidden; stream < end; stream++, at += context_.hidden)
        add_gated(stream, x[row] + at, keys.out[row] + at, values.out[row], normed[row] + at);
      if (end == context_.hyper.count)
        std::fill(normed[row] + width_, normed[row] + round_up(width_, kBlock), 0.0f);
    });
    filter_.run(normed, filtered, true, [&](int row, int first, int count) {
      kernels_.normalize(x[row] + first, filtered[row] + first, nullptr, std::min(count, width_ - first), 0, 1, true);
    });
  }

private:
  // The tokens before a span are the state of a filter that only delays. Floats hold any token exactly.
  Buffer look_up() const {
    const Buffer tokens = take(hash_.size), recent = take(hash_.size), embeddings = take(key_.inputs);
    for (int row = 0; row < rows(); row++)
      for (int i = 0; i < kBlock; i++)
        tokens[row][i] = i < hash_.size ? float(context_.batch.rows[row].token + 1) : 0;
    delay_.run(tokens, recent, false, [](auto...) {});
    for_each_part(runtime_.pool, rows(), hash_.heads, [&](int row, int begin, int end) {
      for (int head = begin; head < end; head++)
        read_output(kernels_, table_.matrix(), hash_.row(recent[row], head), 0, table_.inputs,
                    embeddings[row] + head * table_.inputs);
    });
    return embeddings;
  }

  // Adds the gated value to one stream, and leaves it in `normed` as the filter takes it.
  void add_gated(int stream, float* x, float* key, const float* value, float* normed) const {
    const int hidden = context_.hidden;
    key_norm_.apply(stream, key, key);
    query_norm_.apply(stream, normed, x);
    double sum = 0;
    for (int i = 0; i < hidden; i++)
      sum += key[i] * normed[i];
    const float score = float(sum / std::sqrt(hidden));
    const float gate = sigmoid(score == 0 ? 0 : std::copysign(std::sqrt(std::max(std::fabs(score), 1e-6f)), score));
    kernels_.normalize(normed, value, nullptr, hidden, 0, gate, false);
    kernels_.normalize(x, normed, nullptr, hidden, 0, 1, true);
    filter_norm_.apply(stream, normed, normed);
  }

  int width_;
  const PackedWeights& table_;
  NgramHash hash_;
  const PackedWeights &key_, &value_;
  StreamNorm key_norm_, query_norm_, filter_norm_;
  Filter delay_, filter_;
};

} // namespace

std::unique_ptr<Block> make_block(Context& c, const tsllm_ngram_embedding& n) {
  return std::make_unique<NgramEmbedding>(c, n);
}

} // namespace tsllm
