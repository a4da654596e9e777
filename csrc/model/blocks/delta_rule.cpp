// The gated delta rule. A head's state is cut into slices of kPanel value columns, which are independent,
// and a task takes one head through a span's tokens with each slice in the first-level cache. Where the heads
// alone would leave threads idle, a task takes only some of a head's slices.
#include "model/blocks/filter.h"

namespace tsllm {
namespace {

const tsllm_delta_rule& checked(const tsllm_delta_rule& d) {
  for (const int size : {d.key_heads, d.value_heads, d.key_dim, d.value_dim})
    require(size > 0 && size <= 1 << 11, "the delta rule's heads and their sizes must be between 1 and 2048");
  require(d.value_heads % d.key_heads == 0, "the value heads must be a multiple of the key heads");
  return d;
}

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
        forgetting_(d.log_rate, d.decay_bias, value_heads_), out_norm_(d.out_norm, value_dim_),
        gating_(d.sigmoid_gate ? Gating::kSigmoid : Gating::kSilu), ones_(padded_key_, 1),
        states_(c, size_t(value_heads_) * slices_ * slice_floats_) {}

  bool remembers() const override { return true; }
  void check() const override { states_.check(); }

  void run() override {
    Input input = wiring_.input(context_);
    const Product qkv = into_scratch(input, &qkv_), gate = into_scratch(input, &gate_);
    const Product decay = into_scratch(input, &decay_), strength = into_scratch(input, &strength_);
    multiply(input, {qkv, gate, decay, strength});
    const Buffer filtered = take(qkv_.outputs);
    filter_.run(qkv.out, filtered, true, [](auto...) {});

    const Inputs inputs = {filtered, gate.out, decay.out, strength.out, take(values_)};
    const std::vector<Span>& spans = context_.batch.spans;
    const size_t floats = work_floats();
    float* work = runtime_.scratch.take<float>(floats * runtime_.pool.threads());
    const int parts = parts_per_head();
    runtime_.pool.run(int(spans.size()) * value_heads_ * parts, [&](int task, int thread) {
      const int index = task % parts, head = task / parts;
      const Part part = {head % value_heads_, slices_ * index / parts, slices_ * (index + 1) / parts};
      run_part(inputs, spans[head / value_heads_], part, work + thread * floats);
    });
    if (parts > 1) // the norm needs all of a head's slices
      for_each_part(runtime_.pool, rows(), value_heads_, [&](int row, int begin, int end) {
        for (int head = begin; head < end; head++)
          finish(inputs, row, head, inputs.mixed[row] + head * value_dim_);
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
  struct Part {
    int head, begin, end; // of its slices
  };
  struct Token {
    float *query, *key, *value, *out;
    float decay, strength;
  };

  size_t head_floats() const { return size_t(slices_) * slice_floats_; }
  size_t token_floats() const { return 2 * (padded_key_ + slices_ * kPanel); }
  size_t work_floats() const { return head_floats() + kTokensAtOnce * token_floats(); }

  // So many that no task has more than a thread's share of the work. More would only prepare the same tokens again.
  int parts_per_head() const {
    int64_t longest = 0;
    for (const Span& span : context_.batch.spans)
      longest = std::max<int64_t>(longest, span.count);
    const int64_t all = int64_t(rows()) * value_heads_;
    return int(std::min<int64_t>(slices_, (longest * runtime_.pool.threads() + all - 1) / all));
  }

  void run_part(const Inputs& in, const Span& span, const Part& part, float* work) const {
    const int head = part.head;
    const size_t offset = head * head_floats() + size_t(part.begin) * slice_floats_;
    const size_t floats = size_t(part.end - part.begin) * slice_floats_;
    states_.advance(span, offset, floats, work, kTokensAtOnce, [&](int row, int count, const float* from, float* to) {
      Token tokens[kTokensAtOnce];
      for (int i = 0; i < count; i++)
        tokens[i] = prepare(in, row + i, head, work + head_floats() + i * token_floats());
      advance(tokens, count, part, from, to);
      for (int i = 0; i < count; i++)
        write(in, row + i, part, tokens[i].out);
    });
  }

  Token prepare(const Inputs& in, int row, int head, float* room) const {
    const int padded_value = slices_ * kPanel, key_head = head / (value_heads_ / key_heads_);
    const Token t = {room,
                     room + padded_key_,
                     room + 2 * padded_key_,
                     room + 2 * padded_key_ + padded_value,
                     forgetting_.over(head, forgetting_.step(head, in.decay[row][head])),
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

  void advance(const Token* tokens, int count, const Part& part, const float* from, float* to) const {
    for (int slice = part.begin; slice < part.end; slice++, from += slice_floats_, to += slice_floats_)
      for (int i = 0; i < count; i++) {
        const Token& t = tokens[i];
        kernels_.delta({i ? to : from, to, t.query, t.key, t.value + slice * kPanel, padded_key_, t.decay, t.strength,
                        t.out + slice * kPanel, i + 1 == count ? from + slice_floats_ : nullptr});
      }
  }

  void write(const Inputs& in, int row, const Part& part, const float* out) const {
    if (part.end - part.begin == slices_)
      return finish(in, row, part.head, out);
    const int first = part.begin * kPanel;
    std::copy(out + first, out + std::min(part.end * kPanel, value_dim_),
              in.mixed[row] + part.head * value_dim_ + first);
  }

  void finish(const Inputs& in, int row, int head, const float* out) const {
    float* mixed = in.mixed[row] + head * value_dim_;
    out_norm_.apply(kernels_, mixed, out);
    kernels_.apply_gate(mixed, in.gate[row] + head * value_dim_, value_dim_, gating_);
  }

  Wiring wiring_;
  int key_heads_, value_heads_, key_dim_, value_dim_, padded_key_, slices_, slice_floats_, values_;
  const PackedWeights &qkv_, &gate_, &decay_, &strength_, &out_;
  Filter filter_;
  Decay forgetting_;
  Norm out_norm_;
  Gating gating_;
  std::vector<float> ones_;
  States states_;
};

} // namespace

std::unique_ptr<Block> make_block(Context& c, const tsllm_delta_rule& d) { return std::make_unique<DeltaRule>(c, d); }

} // namespace tsllm
