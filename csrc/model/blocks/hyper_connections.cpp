// Hyper-connections: several residual streams, which each sublayer reads through gates and adds to with weights.
#include "model/blocks/hyper_connections.h"

namespace tsllm {
namespace {

// Owns the streams' memory, so it comes before every block that uses them.
class ExpandStreams : public Block {
public:
  ExpandStreams(Context& c, const tsllm_expand_streams& e)
      : Block(c), from_(c.stream(e.input)), stride_(checked_stride(c, e.streams)),
        pages_(c.max_rows * stride_ * sizeof(float)) {
    c.hyper = {{pages_.take<float>(c.max_rows * stride_), stride_}, e.streams};
  }

  void run() override {
    const int hidden = context_.hidden, streams = context_.hyper.count;
    each_row([&](int row) {
      const float* given =
          context_.batch.embedding_parts == streams ? context_.batch.rows[row].detail.embedding : nullptr;
      for (int stream = 0; stream < streams; stream++)
        std::copy_n(given ? given + stream * hidden : from_[row], hidden, context_.hyper.rows[row] + stream * hidden);
    });
  }

private:
  static size_t checked_stride(const Context& c, int streams) {
    require(!c.hyper.count, "a model's stream is expanded only once");
    require(streams > 0 && streams <= 64 && c.hidden <= (1 << 24) / streams,
            "there are 1 to 64 residual streams, of at most 2^24 numbers in all");
    return Buffer::stride_for(streams * (c.hidden + 1));
  }

  Buffer from_;
  size_t stride_;
  Pages pages_;
};

class MixStreams : public Block {
public:
  MixStreams(Context& c, const tsllm_hyper_connection& h)
      : Block(c), width_(hyper_width(c)), norm_(c, h.norm), down_(required_weights(h.down, kAnySize, width_)),
        up_(required_weights(h.up, width_, down_.outputs)), inject_(optional_weights(h.inject, c.hyper.count, width_)),
        to_(c.stream(h.output)) {}

  void run() override {
    const int hidden = context_.hidden, streams = context_.hyper.count;
    const Buffer x = context_.hyper.rows, normed = take(width_);
    for_each_part(runtime_.pool, rows(), streams, [&](int row, int begin, int end) {
      for (int stream = begin; stream < end; stream++)
        norm_.apply(stream, normed[row] + stream * hidden, x[row] + stream * hidden);
    });
    Input input(runtime_, context_.batch, normed);
    Product low = into_scratch(input, &down_), inject = into_scratch(input, inject_);
    low.scale = inject.scale = 1.0f / streams;
    multiply(input, {low, inject});
    each_row([&](int row) {
      kernels_.apply_gate(low.out[row], low.out[row], down_.outputs, Gating::kSigmoid);
      for (int stream = 0; inject_ && stream < streams; stream++)
        x[row][width_ + stream] = 2 * sigmoid(inject.out[row][stream]);
    });
    Input activated(runtime_, context_.batch, low.out);
    const Product gates = into_scratch(activated, &up_);
    multiply(activated, {gates});
    for_each_part(runtime_.pool, rows(), ceil_div(hidden, kPartColumns), [&](int row, int begin, int end) {
      const int first = begin * kPartColumns, count = std::min(end * kPartColumns, hidden) - first;
      for (int stream = 0; stream < streams; stream++) {
        float* own = normed[row] + stream * hidden + first;
        kernels_.apply_gate(own, gates.out[row] + stream * hidden + first, count, Gating::kSigmoid);
        kernels_.normalize(to_[row] + first, own, nullptr, count, 0, 1.0f / streams, stream > 0);
      }
    });
  }

private:
  static constexpr int kPartColumns = 512; // the fewest that a task takes

  int width_;
  StreamNorm norm_;
  const PackedWeights &down_, &up_;
  const PackedWeights* inject_;
  Buffer to_;
};

class InjectStreams : public Block {
public:
  InjectStreams(Context& c, const tsllm_inject_streams& i)
      : Block(c), width_(hyper_width(c)), from_(c.stream(i.input)) {}

  void run() override {
    const int hidden = context_.hidden;
    for_each_part(runtime_.pool, rows(), context_.hyper.count, [&](int row, int begin, int end) {
      float* x = context_.hyper.rows[row];
      for (int stream = begin; stream < end; stream++)
        kernels_.normalize(x + stream * hidden, from_[row], nullptr, hidden, 0, x[width_ + stream], true);
    });
  }

private:
  int width_;
  Buffer from_;
};

} // namespace

std::unique_ptr<Block> make_block(Context& c, const tsllm_expand_streams& e) {
  return std::make_unique<ExpandStreams>(c, e);
}
std::unique_ptr<Block> make_block(Context& c, const tsllm_hyper_connection& h) {
  return std::make_unique<MixStreams>(c, h);
}
std::unique_ptr<Block> make_block(Context& c, const tsllm_inject_streams& i) {
  return std::make_unique<InjectStreams>(c, i);
}

} // namespace tsllm
