// The gated delta rule. A head's state is cut into slices of kPanel value columns, which are independent,
// and a task takes one head through a span's tokens with each slice in the first-level cache.
#include "model/blocks/filter.h"

namespace tsllm {
namespace {

const tsllm_delta_rule& checked(const tsllm_delta_rule& d) {
  for (const int size : {d.key_heads, d.value_heads, d.key_dim, d.value_dim})
    require(size > 0 && size <= 1 << 11, "the delta rule's heads and their sizes must be between 1 and 2048");
  require(d.value_heads % d.key_heads == 0, "the value heads must be a multiple of the key heads");
  require(d.log_rate.data && d.decay_bias.data, "the delta rule lacks its rates");
  return d;
}

float softplus(float x) { return x > 20 ? x : std::log1p(std::exp(x)); }

class DeltaRule : public Block {
public:
  DeltaRule(Context& c, const tsllm_delta_rule& d)
      : Block(c), wiring_(c, checked(d).wiring), key_heads_(d.key_heads), value_heads_(d.value_heads),
        key_dim_(d.key_dim), value_dim_(d.value_dim), padded_key_(round_up(key_dim_, 16)),
        slices_(ceil_div(value_dim_, kPanel)), slice_floats_(padded_key_ * kPanel), values_(value_heads_ * value_dim_),
        qkv_(required_weights(d.qkv, 2 * key_heads_ * key_dim_ + values_, c.hidden)),
        gate_(required_weights(d.gate, values_, c.hidden)), decay_(required_weights(d.decay, value_heads_, c.hidden)),
        strength_(required_weights(d.strength, value_heads_, c.hidden)),
        out_(required_weights(d.out, c.hidden, values_)), filter_(c, d.filter, qkv_.outputs),
        log_rate_(d.log_rate, value_heads_), decay_bias_(d.decay_bias, value_heads_), out_norm_(d.out_norm, value_dim_),
        ones_(padded_key_, 1), states_(c, size_t(value_heads_) * slices_ * slice_floats_) {}

  bool remembers() const override { return true; }
  void check() const override { states_.check(); }

  void run() override {
    Input input = wiring_.input(context_);
    const Product qkv = into_scratch(input, &qkv_), gate = into_scratch(input, &gate_);
    const Product decay = into_scratch(input, &decay_), strength = into_scratch(input, &strength_);
    multiply(input, {qkv, gate, decay, strength});
    const Buffer filtered = take(qkv_.outputs);
    filter_.run(qkv.out, filtered, true, [](int) {});

    const Inputs inputs = {filtered, gate.out, decay.out, strength.out, take(values_)};
    const std::vector<Span>& spans = context_.batch.spans;
    const size_t floats = work_floats();
    float* work = runtime_.scratch.take<float>(floats * runtime_.pool.threads());
    runtime_.pool.run(int(spans.size()) * value_heads_, [&](int task, int thread) {
      run_head(inputs, spans[task / value_heads_], task % value_heads_, work + thread * floats);
    });
    wiring_.finish(context_, out_, inputs.mixed);
  }

private:
  // Tokens that are prepared at once, and then meet each slice in turn.
  static constexpr int kTokensAtOnce = 16;

  struct Inputs {
    Buffer qkv, gate, decay, strength;
    Buffer mixed; // out
  };
  struct Token {
    float *query, *key, *value, *out;
    float decay, strength;
  };

  size_t head_floats() const { return size_t(slices_) * slice_floats_; }
  size_t token_floats() const { return 2 * (padded_key_ + slices_ * kPanel); }
  size_t work_floats() const { return head_floats() + kTokensAtOnce * token_floats(); }

  void run_head(const Inputs& in, const Span& span, int head, float* work) const {
    const size_t offset = head * head_floats();
    const float* from = states_[span.state] + offset;
    const tsllm_store *store = span.stores, *last = span.stores + span.num_stores;
    for (int done = 0; done < span.count;) {
      const int count = std::min(kTokensAtOnce, (store < last ? store->tokens : span.count) - done);
      Token tokens[kTokensAtOnce];
      for (int i = 0; i < count; i++)
        tokens[i] = prepare(in, span.first + done + i, head, work + head_floats() + i * token_floats());
      const bool stored = store < last && store->tokens == done + count;
      float* to = stored ? states_[store++->slot] + offset : work;
      advance(tokens, count, from, to);
      for (int i = 0; i < count; i++)
        finish(in, span.first + done + i, head, tokens[i].out);
      done += count;
      for (; store < last && store->tokens == done; store++)
        std::copy_n(to, head_floats(), states_[store->slot] + offset);
      from = to;
    }
  }

  Token prepare(const Inputs& in, int row, int head, float* room) const {
    const int padded_value = slices_ * kPanel, key_head = head / (value_heads_ / key_heads_);
    const float rate = std::exp(log_rate_[head]) * softplus(in.decay[row][head] + decay_bias_[head]);
    // A decay that is next to nothing would only fill the state with slow subnormal numbers.
    const Token t = {room,
                     room + padded_key_,
                     room + 2 * padded_key_,
                     room + 2 * padded_key_ + padded_value,
                     rate > 40 ? 0 : std::exp(-rate),
                     sigmoid(in.strength[row][head])};
    const float* qkv = in.qkv[row];
    // An L2 norm is an RMS norm divided by the root of the size. The query is divided by that once more.
    const float eps = 1e-6f / key_dim_, root = 1 / std::sqrt(float(key_dim_));
    kernels_.normalize(t.query, qkv + key_head * key_dim_, ones_.data(), key_dim_, eps, root * root, false);
    kernels_.normalize(t.key, qkv + (key_heads_ + key_head) * key_dim_, ones_.data(), key_dim_, eps, root, false);
    std::copy_n(qkv + 2 * key_heads_ * key_dim_ + head * value_dim_, value_dim_, t.value);
    std::fill(t.query + key_dim_, t.query + padded_key_, 0.0f);
    std::fill(t.key + key_dim_, t.key + padded_key_, 0.0f);
    std::fill(t.value + value_dim_, t.value + padded_value, 0.0f);
    return t;
  }

  void advance(const Token* tokens, int count, const float* from, float* to) const {
    for (int slice = 0; slice < slices_; slice++, from += slice_floats_, to += slice_floats_)
      for (int i = 0; i < count; i++) {
        const Token& t = tokens[i];
        kernels_.delta({i ? to : from, to, t.query, t.key, t.value + slice * kPanel, padded_key_, t.decay, t.strength,
                        t.out + slice * kPanel, i + 1 == count ? from + slice_floats_ : nullptr});
      }
  }

  void finish(const Inputs& in, int row, int head, const float* out) const {
    float* mixed = in.mixed[row] + head * value_dim_;
    out_norm_.apply(kernels_, mixed, out);
    kernels_.apply_gate(mixed, in.gate[row] + head * value_dim_, value_dim_, Gating::kSilu);
  }

  Wiring wiring_;
  int key_heads_, value_heads_, key_dim_, value_dim_, padded_key_, slices_, slice_floats_, values_;
  const PackedWeights &qkv_, &gate_, &decay_, &strength_, &out_;
  Filter filter_;
  Vector log_rate_, decay_bias_;
  Norm out_norm_;
  std::vector<float> ones_;
  States states_;
};

} // namespace

std::unique_ptr<Block> make_block(Context& c, const tsllm_delta_rule& d) { return std::make_unique<DeltaRule>(c, d); }

} // namespace tsllm
