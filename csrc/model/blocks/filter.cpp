#include "model/blocks/filter.h"

namespace tsllm {

States::States(Context& c, size_t floats)
    : context_(c), floats_(floats), pages_((c.state_slots + 1) * floats * sizeof(float)),
      data_(pages_.take<float>((c.state_slots + 1) * floats)) {
  c.state_regions.push_back({(*this)[0], int64_t(floats * sizeof(float)), c.state_slots});
}

void States::check() const {
  for (const Span& span : context_.batch.spans) {
    require(span.state >= -1 && span.state < context_.state_slots, "a state slot does not exist");
    require((span.state < 0) == (span.position == 0), "a span has a state if, and only if, tokens come before it");
    int tokens = 1;
    for (const tsllm_store* store = span.stores; store < span.stores + span.num_stores; store++) {
      require(store->slot >= 0 && store->slot < context_.state_slots, "a state slot does not exist");
      require(store->tokens >= tokens && store->tokens <= span.count, "a span's stores are out of order");
      tokens = store->tokens;
    }
  }
}

Decay::Decay(const tsllm_vector& log_rate, const tsllm_vector& step_bias, int heads) : bias_(step_bias, heads) {
  require(log_rate.data && step_bias.data, "a recurrent block lacks its rates");
  const Vector logs(log_rate, heads);
  for (int head = 0; head < heads; head++)
    rates_.push_back(std::exp(logs[head]));
}

static int checked_width(const tsllm_filter& f, int channels, int most) {
  require(f.width > 0 && f.width <= most, "a filter has 1 to 64 taps");
  require(f.taps.data && f.taps.size == int64_t(channels) * f.width, "a filter has the wrong number of taps");
  return f.width;
}

Filter::Filter(Context& c, const tsllm_filter& f, int channels)
    : context_(c), width_(checked_width(f, channels, kMostTaps)), padded_(round_up(channels, kBlock)),
      taps_(size_t(width_) * padded_), bias_(f.bias, channels), states_(c, size_t(width_ - 1) * padded_) {
  for (int channel = 0; channel < channels; channel++) {
    const int part = channel / kPartChannels;
    const size_t first = first_channel(part), count = first_channel(part + 1) - first;
    for (int tap = 0; tap < width_; tap++)
      taps_[first * width_ + tap * count + channel - first] = f.taps.data[size_t(channel) * width_ + tap];
  }
}

// Returns a copy of each span's state, which frees its slot for the new one.
Buffer Filter::swap_history(Buffer x) const {
  const Runtime runtime = context_.runtime;
  const std::vector<Span>& spans = context_.batch.spans;
  const int kept = width_ - 1;
  const Buffer history = {runtime.scratch.take<float>(spans.size() * kept * padded_), size_t(kept) * padded_};
  const int pieces = std::min(parts(), pieces_for_each(runtime.pool, int(spans.size())));
  runtime.pool.run(int(spans.size()) * pieces, [&](int task, int) {
    const int index = task / pieces, piece = task % pieces;
    const int first = first_channel(parts() * piece / pieces);
    const int count = first_channel(parts() * (piece + 1) / pieces) - first;
    const Span& span = spans[index];
    for (int i = 0; i < kept; i++)
      std::copy_n(states_[span.state] + i * padded_ + first, count, history[index] + i * padded_ + first);
    for (const tsllm_store* store = span.stores; store < span.stores + span.num_stores; store++)
      for (int i = 0; i < kept; i++)
        std::copy_n(input(x, history, index, store->tokens - kept + i) + first, count,
                    states_[store->slot] + i * padded_ + first);
  });
  return history;
}

// A negative offset is before the span.
const float* Filter::input(Buffer x, Buffer history, int span, int offset) const {
  return offset < 0 ? history[span] + (width_ - 1 + offset) * padded_ : x[context_.batch.spans[span].first + offset];
}

void Filter::filter_row(Buffer x, Buffer history, int row, int begin, int end, float* out, bool silu) const {
  const int span = context_.batch.rows[row].span, offset = row - context_.batch.spans[span].first;
  for (int part = begin; part < end; part++) {
    const int first = first_channel(part);
    const float* inputs[kMostTaps];
    for (int tap = 0; tap < width_; tap++)
      inputs[tap] = input(x, history, span, offset - (width_ - 1) + tap) + first;
    context_.runtime.kernels.filter(out + first, inputs, &taps_[size_t(first) * width_],
                                    bias_.data() ? bias_.data() + first : nullptr, width_,
                                    first_channel(part + 1) - first, silu);
  }
}

} // namespace tsllm
