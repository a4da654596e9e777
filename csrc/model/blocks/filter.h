#pragma once

#include "model/blocks/block.h"

namespace tsllm {

// What one recurrent block remembers: `floats` numbers in each of the model's slots, and an empty state.
class States {
public:
  States(Context&, size_t floats);

  // Throws unless the step's spans name only slots that exist, at tokens that they have.
  void check() const;
  // Slot -1 is all zeros.
  float* operator[](int slot) const { return data_ + (slot + 1) * floats_; }

  // Takes a part of the state through a span's tokens, and stores it where the span asks. Calls f(row, count, from, to)
  // for runs of up to `most_tokens`, where `to` may be `from`. `work` has room for the part.
  template <class F>
  void advance(const Span& span, size_t offset, size_t floats, float* work, int most_tokens, const F& f) const {
    const float* from = (*this)[span.state] + offset;
    const tsllm_store *store = span.stores, *last = span.stores + span.num_stores;
    for (int done = 0; done < span.count;) {
      const int count = std::min(most_tokens, (store < last ? store->tokens : span.count) - done);
      const bool is_stored = store < last && store->tokens == done + count;
      float* to = is_stored ? (*this)[store++->slot] + offset : work;
      f(span.first + done, count, from, to);
      done += count;
      for (; store < last && store->tokens == done; store++)
        std::copy_n(to, floats, (*this)[store->slot] + offset);
      from = to;
    }
  }

private:
  const Context& context_;
  size_t floats_;
  Pages pages_;
  float* data_;
};

// How fast each head forgets: in a time step, its state shrinks by exp(-exp(log_rate) * step).
class Decay {
public:
  Decay(const tsllm_vector& log_rate, const tsllm_vector& step_bias, int heads);

  // The softplus of a projection's output and the bias.
  float step(int head, float projected) const {
    const float x = projected + bias_[head];
    return x > 20 ? x : std::log1p(std::exp(x));
  }
  // A factor that is next to nothing would only fill the state with slow subnormal numbers.
  float over(int head, float step) const {
    const float rate = rates_[head] * step;
    return rate > 40 ? 0 : std::exp(-rate);
  }

private:
  std::vector<float> rates_;
  Vector bias_;
};

// A causal filter on each channel. Its state is the last width - 1 inputs.
class Filter {
public:
  Filter(Context&, const tsllm_filter&, int channels);

  void check() const { states_.check(); }

  // Filters the step's rows, whose padding must be zero, and stores the states that the spans ask for.
  // Calls then(row, first, count) as those channels of a row of `out` are ready, padding included.
  template <class F> void run(Buffer x, Buffer out, bool silu, const F& then) const {
    const Buffer history = swap_history(x);
    for_each_part(context_.runtime.pool, context_.batch.size(), parts(), [&](int row, int begin, int end) {
      filter_row(x, history, row, begin, end, out[row], silu);
      then(row, first_channel(begin), first_channel(end) - first_channel(begin));
    });
  }

private:
  static constexpr int kMostTaps = 64;
  static constexpr int kPartChannels = 512; // the fewest that a task takes

  int parts() const { return ceil_div(padded_, kPartChannels); }
  int first_channel(int part) const { return std::min(part * kPartChannels, padded_); }

  Buffer swap_history(Buffer x) const;
  const float* input(Buffer x, Buffer history, int span, int offset) const;
  void filter_row(Buffer x, Buffer history, int row, int begin, int end, float* out, bool silu) const;

  const Context& context_;
  int width_, padded_;
  std::vector<float> taps_; // [part][width][the part's channels]
  Vector bias_;
  States states_;
};

} // namespace tsllm
