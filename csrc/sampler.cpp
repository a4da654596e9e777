#include "sampler.h"

#include <algorithm>
#include <cmath>
#include <functional>

#include "random.h"

namespace tsllm {
namespace {

constexpr int kChunk = 256; // tokens that a search skips at once

bool has_penalties(const tsllm_draw& d) {
  return d.repetition_penalty != 1 || d.presence_penalty != 0 || d.frequency_penalty != 0;
}

class Draw {
public:
  Draw(const Kernels& kernels, Sampler::Scratch& scratch, const tsllm_draw& draw, int vocab)
      : kernels_(kernels), scratch_(scratch), draw_(draw), vocab_(vocab), weights_(scratch.weights.data()) {}

  int choose() {
    const float* logits = has_penalties(draw_) ? penalized() : draw_.logits;
    const int best = most_likely(logits);
    if (best < 0 || draw_.temperature < 1e-5f || draw_.top_k == 1 || draw_.top_p <= 0)
      return best;
    kernels_.exponentiate(logits, vocab_, logits[best], 1 / draw_.temperature, weights_);

    // Tokens that weigh no more than `floor` are out. The most likely one weighs 1.
    float floor = draw_.top_k > 0 && draw_.top_k < vocab_ ? just_below(kth_weight()) : 0;
    double mass = mass_above(floor);
    const double nucleus = draw_.top_p * mass;
    if (just_below(draw_.min_p) > floor)
      mass = mass_above(floor = just_below(draw_.min_p));

    // A token is in the nucleus if the heavier ones do not fill it. If they do, all of the nucleus
    // is among them, so drawing again from those alone leaves its proportions as they were.
    Random random(Random(draw_.seed).bits() + draw_.history_length);
    for (;;) {
      const int token = token_at(random.uniform() * mass, floor);
      if (draw_.top_p >= 1)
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
    std::copy_n(draw_.logits, vocab_, weights_);
    int* counts = scratch_.counts.data(); // one more than the times generated, for a token that was seen
    for (int i = 0; i < draw_.history_length; i++) {
      int& count = counts[draw_.history[i]];
      count = std::max(count, 1) + (i >= draw_.prompt_length);
    }
    for (int i = 0; i < draw_.history_length; i++) {
      const int token = draw_.history[i], generated = counts[token] - 1;
      if (generated < 0)
        continue;
      float& logit = weights_[token];
      logit = logit > 0 ? logit / draw_.repetition_penalty : logit * draw_.repetition_penalty;
      logit -= generated * draw_.frequency_penalty + (generated ? draw_.presence_penalty : 0);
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
    const int k = draw_.top_k;
    float* kept = scratch_.candidates.data();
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
      mass += scratch_.chunk_sums[start / kChunk] = kernels_.sum_above(weights_ + start, chunk_size(start), floor);
    return mass;
  }

  // Follows mass_above(floor). Where rounding leaves some mass over, the last token takes it.
  int token_at(double mass, float floor) const {
    int start = 0;
    double before = 0, through = 0;
    for (int chunk = 0; chunk * kChunk < vocab_ && through <= mass; chunk++)
      if (scratch_.chunk_sums[chunk] > 0) {
        start = chunk * kChunk;
        before = through;
        through += scratch_.chunk_sums[chunk];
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
  Sampler::Scratch& scratch_;
  const tsllm_draw& draw_;
  int vocab_;
  float* weights_;
};

} // namespace

void Sampler::sample(tsllm_draw* draws, int count, int vocab) {
  require(vocab > 0, "the vocabulary is empty");
  for (const tsllm_draw* d = draws; d < draws + count; d++) {
    require(d->temperature >= 0 && std::isfinite(d->temperature) && d->top_p >= 0 && d->min_p >= 0 && d->min_p <= 1,
            "a sampling option is out of range");
    if (has_penalties(*d))
      require(std::all_of(d->history, d->history + d->history_length, [&](int id) { return id >= 0 && id < vocab; }),
              "a token id is outside the vocabulary");
  }
  for (Scratch& scratch : scratch_) {
    scratch.weights.resize(vocab);
    scratch.candidates.resize(vocab);
    scratch.counts.resize(vocab);
    scratch.chunk_sums.resize(ceil_div(vocab, kChunk));
  }
  runtime_.pool.run(count, [&](int i, int thread) {
    draws[i].token = Draw(runtime_.kernels, scratch_[thread], draws[i], vocab).choose();
  });
}

} // namespace tsllm
