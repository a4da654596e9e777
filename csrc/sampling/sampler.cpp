#include "sampling/sampler.h"

#include <algorithm>
#include <cmath>
#include <functional>

#include "runtime/random.h"

namespace tsllm {
namespace {

constexpr int kChunk = 256; // tokens that a search skips at once

bool has_penalties(const tsllm_sample_row& d) {
  return d.repetition_penalty != 1 || d.presence_penalty != 0 || d.frequency_penalty != 0;
}

class RowSampler {
public:
  RowSampler(const Kernels& kernels, Sampler::Buffers& buffers, const tsllm_sample_row& row, int vocab)
      : kernels_(kernels), buffers_(buffers), row_(row), vocab_(vocab), weights_(buffers.weights.data()) {}

  int choose() {
    const float* logits = has_penalties(row_) ? penalized() : row_.logits;
    const int best = most_likely(logits);
    if (best < 0 || row_.temperature < 1e-5f || row_.top_k == 1 || row_.top_p <= 0)
      return best;
    kernels_.exponentiate(logits, vocab_, logits[best], 1 / row_.temperature, weights_);

    // Tokens that weigh no more than `floor` are out. The most likely one weighs 1.
    float floor = row_.top_k > 0 && row_.top_k < vocab_ ? just_below(kth_weight()) : 0;
    double mass = mass_above(floor);
    const double nucleus = row_.top_p * mass;
    if (just_below(row_.min_p) > floor)
      mass = mass_above(floor = just_below(row_.min_p));

    // A token is in the nucleus if the heavier ones do not fill it. If they do, all of the nucleus
    // is among them, so drawing again from those alone leaves its proportions as they were.
    Random random(Random(row_.seed).bits() + row_.history_length);
    for (;;) {
      const int token = token_at(random.uniform() * mass, floor);
      if (row_.top_p >= 1)
        return token;
      mass = mass_above(floor = weights_[token]);
      if (mass < nucleus)
        return token;
    }
  }

private:
  static float just_below(float x) { return std::nextafter(x, 0.0f); }
  int chunk_size(int start) const { return std::min(kChunk, vocab_ - start); }

  // Repetition counts the prompt too; presence and frequency count only the output.
  const float* penalized() {
    std::copy_n(row_.logits, vocab_, weights_);
    int* counts = buffers_.counts.data(); // one more than the times generated, for a token that was seen
    for (int i = 0; i < row_.history_length; i++) {
      int& count = counts[row_.history[i]];
      count = std::max(count, 1) + (i >= row_.prompt_length);
    }
    for (int i = 0; i < row_.history_length; i++) {
      const int token = row_.history[i], generated = counts[token] - 1;
      if (generated < 0)
        continue;
      float& logit = weights_[token];
      logit = logit > 0 ? logit / row_.repetition_penalty : logit * row_.repetition_penalty;
      logit -= generated * row_.frequency_penalty + (generated ? row_.presence_penalty : 0);
      counts[token] = 0;
    }
    return weights_;
  }

  int most_likely(const float* logits) const {
    float top = -INFINITY;
    int where = 0;
    for (int start = 0; start < vocab_; start += 4 * kChunk)
      if (const float here = kernels_.largest(logits + start, std::min(4 * kChunk, vocab_ - start)); here > top) {
        top = here;
        where = start;
      }
    return std::isfinite(top) ? int(std::find(logits + where, logits + vocab_, top) - logits) : -1;
  }

  // Collects weights above a bar, and raises the bar whenever there are twice too many.
  float kth_weight() {
    const int k = row_.top_k;
    float* kept = buffers_.candidates.data();
    int count = 0;
    float bar = -1;
    const auto raise_bar = [&] {
      std::nth_element(kept, kept + k - 1, kept + count, std::greater<float>());
      bar = kept[k - 1];
      count = k;
    };
    for (int start = 0; start < vocab_; start += kChunk) {
      if (kernels_.largest(weights_ + start, chunk_size(start)) <= bar)
        continue;
      for (int i = start; i < start + chunk_size(start); i++)
        if (weights_[i] > bar)
          kept[count++] = weights_[i];
      if (count >= 2 * k)
        raise_bar();
    }
    raise_bar();
    return bar;
  }

  double mass_above(float floor) {
    double mass = 0;
    for (int start = 0; start < vocab_; start += kChunk)
      mass += buffers_.chunk_sums[start / kChunk] = kernels_.sum_above(weights_ + start, chunk_size(start), floor);
    return mass;
  }

  // Follows mass_above(floor). Where rounding leaves some mass over, the last token takes it.
  int token_at(double mass, float floor) const {
    int start = 0;
    double before = 0, through = 0;
    for (int chunk = 0; chunk * kChunk < vocab_ && through <= mass; chunk++)
      if (buffers_.chunk_sums[chunk] > 0) {
        start = chunk * kChunk;
        before = through;
        through += buffers_.chunk_sums[chunk];
      }
    int token = start;
    for (int i = start; i < start + chunk_size(start) && before <= mass; i++)
      if (weights_[i] > floor) {
        token = i;
        before += weights_[i];
      }
    return token;
  }

  const Kernels& kernels_;
  Sampler::Buffers& buffers_;
  const tsllm_sample_row& row_;
  int vocab_;
  float* weights_;
};

} // namespace

void Sampler::sample(tsllm_sample_row* rows, int count, int vocab) {
  require(vocab > 0, "the vocabulary is empty");
  for (const tsllm_sample_row* d = rows; d < rows + count; d++) {
    require(d->temperature >= 0 && std::isfinite(d->temperature) && d->top_p >= 0 && d->min_p >= 0 && d->min_p <= 1,
            "a sampling option is out of range");
    if (has_penalties(*d))
      require(std::all_of(d->history, d->history + d->history_length, [&](int id) { return id >= 0 && id < vocab; }),
              "a token id is outside the vocabulary");
  }
  const int workers = std::min(count, runtime_.pool.threads());
  buffers_.resize(std::max<size_t>(workers, buffers_.size()));
  for (Buffers& buffers : buffers_) {
    buffers.weights.resize(vocab);
    buffers.candidates.resize(vocab);
    buffers.counts.resize(vocab);
    buffers.chunk_sums.resize(ceil_div(vocab, kChunk));
  }
  std::atomic<int> next{0};
  runtime_.pool.run(workers, [&](int worker, int) {
    for (int i = next++; i < count; i = next++)
      rows[i].token = RowSampler(runtime_.kernels, buffers_[worker], rows[i], vocab).choose();
  });
}

} // namespace tsllm
