// The blocks that start, combine, shorten and end the streams.
#include <cstring>

#include "model/blocks/block.h"
#include "weights/matrix.h"

namespace tsllm {
namespace {

void check_parts(const Batch& batch, int needed) {
  for (const Row& row : batch.rows)
    require(!row.detail.embedding || batch.embedding_parts >= needed, "a given embedding lacks a part");
}

class Embed : public Block {
public:
  Embed(Context& c, const tsllm_embed& e)
      : Block(c), table_(required_weights(e.table, c.vocab, c.hidden)), to_(c.stream(e.output)), scale_(e.scale),
        positions_(e.positions, e.positions.size), segments_(e.segments, e.segments.size),
        num_positions_(e.positions.size / c.hidden), num_segments_(e.segments.size / c.hidden) {}

  void check() const override {
    check_parts(context_.batch, 1);
    for (const Row& row : context_.batch.rows) {
      require(!positions_.data() || row.position < num_positions_, "a position has no embedding");
      require(!segments_.data() || uint32_t(row.detail.segment) < uint32_t(num_segments_),
              "a segment has no embedding");
    }
  }

  void run() override {
    const int hidden = context_.hidden;
    each_row([&](int row) {
      const Row& own = context_.batch.rows[row];
      const auto add = [&](const Vector& table, size_t index) {
        if (table.data())
          kernels_.normalize(to_[row], table.data() + index * hidden, nullptr, hidden, 0, 1, true);
      };
      if (own.detail.embedding) {
        std::copy_n(own.detail.embedding, hidden, to_[row]);
      } else {
        read_output(kernels_, table_.matrix(), own.token, 0, hidden, to_[row]);
        kernels_.normalize(to_[row], to_[row], nullptr, hidden, 0, scale_, false);
      }
      add(segments_, own.detail.segment);
      add(positions_, own.position);
    });
  }

private:
  const PackedWeights& table_;
  Buffer to_;
  float scale_;
  Vector positions_, segments_;
  int num_positions_, num_segments_;
};

class AddGiven : public Block {
public:
  AddGiven(Context& c, const tsllm_add_given& a) : Block(c), to_(c.stream(a.stream)), part_(a.part) {
    require(part_ > 0 && part_ < 1 << 16, "no such part of an embedding");
  }

  void check() const override { check_parts(context_.batch, part_ + 1); }

  void run() override {
    if (context_.batch.embedding_parts <= part_) // no row has one
      return;
    each_row([&](int row) {
      if (const float* given = context_.batch.rows[row].detail.embedding)
        kernels_.normalize(to_[row], given + size_t(part_) * context_.hidden, nullptr, context_.hidden, 0, 1, true);
    });
  }

private:
  Buffer to_;
  int part_;
};

class LayerNorm : public Block {
public:
  LayerNorm(Context& c, const tsllm_layer_norm& n)
      : Block(c), weight_(n.weight, c.hidden), bias_(n.bias, c.hidden), eps_(n.eps), from_(c.stream(n.source)),
        to_(c.stream(n.stream)) {
    require(weight_.data() && bias_.data(), "a layer norm has a weight and a bias");
  }

  void run() override {
    each_row([&](int row) {
      if (from_.data != to_.data)
        std::copy_n(from_[row], context_.hidden, to_[row]);
      kernels_.layer_norm(to_[row], weight_.data(), bias_.data(), context_.hidden, eps_);
    });
  }

private:
  Vector weight_, bias_;
  float eps_;
  Buffer from_, to_;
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
      if (const Buffer hyper = context_.hyper.rows; hyper.data && streams_ >> TSLLM_STREAMS & 1 && from != kept)
        std::memmove(hyper[kept], hyper[from], span.logits * hyper.stride * sizeof(float));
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
      : Block(c), projection_(optional_weights(h.projection, c.outputs, c.hidden)), norm_(h.norm, c.hidden),
        from_(c.stream(h.input)), scale_(h.scale), softcap_(h.softcap) {
    require(projection_ || c.outputs == c.hidden, "without a projection, the outputs are the hidden states");
  }

  void run() override {
    const Buffer logits = context_.logits;
    if (!projection_)
      return each_row([&](int row) { norm_.apply(kernels_, logits[row], from_[row]); });
    Input input = norm_.input(context_, from_);
    multiply(input, {{projection_, logits, false, scale_}});
    if (softcap_ <= 0)
      return;
    constexpr size_t kPiece = 1 << 13;
    const size_t total = rows() * logits.stride;
    runtime_.pool.run(int((total + kPiece - 1) / kPiece), [&](int task, int) {
      kernels_.soft_cap(logits.data + task * kPiece, int(std::min(kPiece, total - task * kPiece)), softcap_);
    });
  }

private:
  const PackedWeights* projection_;
  Norm norm_;
  Buffer from_;
  float scale_, softcap_;
};

} // namespace

std::unique_ptr<Block> make_block(Context& c, const tsllm_embed& e) { return std::make_unique<Embed>(c, e); }
std::unique_ptr<Block> make_block(Context& c, const tsllm_wiring& w) { return std::make_unique<Add>(c, w); }
std::unique_ptr<Block> make_block(Context& c, const tsllm_keep_wanted& k) { return std::make_unique<KeepWanted>(c, k); }
std::unique_ptr<Block> make_block(Context& c, const tsllm_head& h) { return std::make_unique<Head>(c, h); }
std::unique_ptr<Block> make_block(Context& c, const tsllm_layer_norm& n) { return std::make_unique<LayerNorm>(c, n); }
std::unique_ptr<Block> make_block(Context& c, const tsllm_add_given& a) { return std::make_unique<AddGiven>(c, a); }

} // namespace tsllm
