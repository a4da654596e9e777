// The scores by which sparse attention's indexer chooses groups of keys.
#pragma once

namespace tsllm {
namespace {

// A tile is as many dot products as there are lanes, so that one fold adds up each of them.
void score_groups(const float* queries, int heads, int width, const float* const* keys, int count, float* scores) {
  constexpr int H = kIndexHeads, K = kLanes / H;
  for (int first = 0; first < count; first += K) {
    Floats total = {};
    for (const float* tile = queries; tile < queries + heads * width; tile += H * width) {
      Floats sums[kLanes] = {};
      for (int d = 0; d < width; d += kLanes)
        UNROLLED (k, K) {
          const Floats key = load(keys[first + k] + d);
          UNROLLED (h, H)
            sums[k * H + h] = fma(key, load(tile + h * width + d), sums[k * H + h]);
        }
      total += max(fold_each(sums, [](Floats a, Floats b) { return a + b; }), Floats{});
    }
    total = sum_lanes<H / 2>(total);
    UNROLLED (k, K)
      scores[first + k] = total[k * H];
  }
}

} // namespace
} // namespace tsllm
