// The blocks that start, combine, shorten and end the streams.
#include <cstring>

#include "../matrix.h"
#include "block.h"

namespace tsllm {
namespace {

class Embed : public Block {
public:
  Embed(Context& c, const tsllm_embed& e)
      : Block(c), table_(required_stack(e.table, c.vocab, c.hidden)), to_(c.stream(e.output)), scale_(e.scale) {}

  void run() override {
    each_row([&](int row) {
      read_output(kernels_, table_.matrix(), context_.batch.rows[row].token, 0, context_.hidden, to_[row]);
      kernels_.normalize(to_[row], to_[row], nullptr, context_.hidden, 0, scale_, false);
    });
  }

private:
  const Stack& table_;
  Buffer to_;
  float scale_;
};

class Add : public Block {
public:
  Add(Context& c, const tsllm_wiring& w) : Block(c), w_(c, w) {}

  void run() override {
    each_row([&](int row) { w_.norm.apply(kernels_, w_.to[row], w_.from[row], w_.scale, w_.accumulate); });
  }

private:
  Wiring w_;
};

class KeepWanted : public Block {
public:
  KeepWanted(Context& c, const tsllm_keep_wanted& k) : Block(c), streams_(k.streams) {}

  void run() override {
    int kept = 0;
    for (const Span& span : context_.batch.spans) {
      const int from = span.first + span.count - span.logits;
      for (int index = 0; index < TSLLM_STREAMS && from != kept; index++)
        if (const Buffer stream = context_.streams[index]; streams_ >> index & 1)
          std::memmove(stream[kept], stream[from], span.logits * stream.stride * sizeof(float));
      kept += span.logits;
    }
    if (kept == rows())
      return;
    context_.batch.keep_wanted();
    context_.fill_ropes();
  }

private:
  int streams_;
};

class Head : public Block {
public:
  Head(Context& c, const tsllm_head& h)
      : Block(c), projection_(required_stack(h.projection, c.vocab, c.hidden)), norm_(h.norm, c.hidden),
        from_(c.stream(h.input)), scale_(h.scale), softcap_(h.softcap) {}

  void run() override {
    const Buffer logits = context_.logits;
    Input input = norm_.input(context_, from_);
    multiply(input, {{&projection_, logits, false, scale_}});
    if (softcap_ <= 0)
      return;
    constexpr size_t kPiece = 1 << 13;
    const size_t total = rows() * logits.stride;
    runtime_.pool.run(int((total + kPiece - 1) / kPiece), [&](int task, int) {
      kernels_.soft_cap(logits.data + task * kPiece, int(std::min(kPiece, total - task * kPiece)), softcap_);
    });
  }

private:
  const Stack& projection_;
  Norm norm_;
  Buffer from_;
  float scale_, softcap_;
};

} // namespace

std::unique_ptr<Block> make_block(Context& c, const tsllm_embed& e) { return std::make_unique<Embed>(c, e); }
std::unique_ptr<Block> make_block(Context& c, const tsllm_wiring& w) { return std::make_unique<Add>(c, w); }
std::unique_ptr<Block> make_block(Context& c, const tsllm_keep_wanted& k) { return std::make_unique<KeepWanted>(c, k); }
std::unique_ptr<Block> make_block(Context& c, const tsllm_head& h) { return std::make_unique<Head>(c, h); }

} // namespace tsllm
