// Weights to groups of int8 or int4. A lane is a group, and nothing is fused, so every instruction
// set gives the same bytes.
#pragma once

namespace tsllm {
namespace {

// The level nearest to x; `code` is what is stored for it.
template <int Format> INLINE Floats nearest_level(Floats x, Ints& code) {
  if constexpr (Format == TSLLM_INT8) {
    code = nearest(clamp(x, 127));
    return to_floats(code);
  } else {
    Floats level = splat(float(kInt4Levels[0]));
    code = Ints{};
    UNROLLED (i, 15) {
      const Ints above = x > (kInt4Levels[i] + kInt4Levels[i + 1]) / 2.0f;
      level = above ? splat(float(kInt4Levels[i + 1])) : level;
      code -= above;
    }
    return level;
  }
}

INLINE Floats ratio(Floats a, Floats b) { return b == 0.0f ? Floats{} : a / b; }

INLINE Floats round_to_half(Floats x) {
  Half halves[kLanes];
  store(halves, clamp(x, 65504.0f));
  return load(halves);
}

// Tries scales around the one that just fits the largest weight, and keeps the one with the least error.
template <int Format> INLINE Floats best_scale(const Floats* x, int size) {
  constexpr int kTrials = Format == TSLLM_INT8 ? 16 : 12;
  constexpr float kFirstReach = Format == TSLLM_INT8 ? 127.4f : -1.118f * kInt4Levels[0];
  constexpr float kStep = Format == TSLLM_INT8 ? 0.6f : -0.0275f * kInt4Levels[0];
  Floats extreme = {}, mean_square = {};
  for (int i = 0; i < size; i++) {
    extreme = abs(x[i]) > abs(extreme) ? x[i] : extreme;
    mean_square += x[i] * x[i] * (1.0f / size);
  }
  Floats best = {}, least = splat(kInfinity);
  for (int trial = 0; trial < kTrials; trial++) {
    const Floats inverse = ratio(splat(trial * kStep - kFirstReach), extreme);
    Floats levels[kMostRounded], importance[kMostRounded], cross = {}, squares = {}, error = {};
    for (int i = 0; i < size; i++) {
      Ints code;
      levels[i] = nearest_level<Format>(x[i] * inverse, code);
      // At four bits, an error in a large weight costs the model more than one in a small weight.
      importance[i] = Format == TSLLM_INT8 ? splat(1.0f) : mean_square + x[i] * x[i];
      cross += importance[i] * levels[i] * x[i];
      squares += importance[i] * levels[i] * levels[i];
    }
    const Floats scale = round_to_half(ratio(cross, squares));
    for (int i = 0; i < size; i++) {
      const Floats miss = x[i] - levels[i] * scale;
      error += importance[i] * miss * miss;
    }
    best = error < least ? scale : best;
    least = min(error, least);
  }
  return best;
}

template <int Format> void quantize_to(const float* source, int groups, int size, int8_t* codes, Half* scales) {
  for (int first = 0; first < groups; first += kLanes) {
    const int count = min(kLanes, groups - first);
    Floats x[kMostRounded];
    for (int lane = 0; lane < kLanes; lane++)
      for (int i = 0; i < size; i++)
        x[i][lane] = lane < count ? source[(first + lane) * size + i] : 0;
    const Floats scale = best_scale<Format>(x, size), inverse = ratio(splat(1.0f), scale);
    Half halves[kLanes];
    store(halves, scale);
    Ints code[kMostRounded];
    for (int i = 0; i < size; i++)
      nearest_level<Format>(x[i] * inverse, code[i]);
    for (int lane = 0; lane < count; lane++) {
      scales[first + lane] = halves[lane];
      for (int i = 0; i < size; i++)
        codes[(first + lane) * size + i] = int8_t(code[i][lane]);
    }
  }
}

void quantize(const float* x, int groups, int size, int format, int8_t* codes, Half* scales) {
  if (is_8_bit(format))
    quantize_to<TSLLM_INT8>(x, groups, size, codes, scales);
  else
    quantize_to<TSLLM_INT4>(x, groups, size, codes, scales);
}

// Rounds a group's inputs in order with one scale, and lets each make up for the misses of those before it.
// Here a lane is an output. Returns what the group's errors cost.
INLINE Floats round_in_turn(const RoundingTask& t, const Floats* weights, const Floats* shifts, Floats scale,
                            Ints* codes, Floats* misses) {
  const int size = t.size;
  const Floats inverse = ratio(splat(1.0f), scale);
  Floats cost = {}, wanted[kMostRounded];
  for (int i = 0; i < size; i++)
    wanted[i] = weights[i] + shifts[i];
  for (int i = 0; i < size; i++) {
    const Floats rounded = nearest_level<TSLLM_INT4>(wanted[i] * inverse, codes[i]) * scale;
    cost += t.costs[i] * (wanted[i] - rounded) * (wanted[i] - rounded);
    misses[i] = weights[i] - rounded;
    for (int later = i + 1; later < size; later++)
      wanted[later] += misses[i] * t.feedback[i * size + later];
  }
  return cost;
}

// Each trial puts the largest weight at another level, on the longer side of the table or on the shorter. The last
// trials stay close to the best scale so far.
void round_block(const RoundingTask& t) {
  constexpr int kWide = 28, kOnLongerSide = 20, kClose = 16;
  const int size = t.size;
  for (int first = 0; first < t.outputs; first += kLanes) {
    const int count = min(kLanes, t.outputs - first);
    Floats weights[kMostRounded], shifts[kMostRounded], misses[kMostRounded], extreme = {};
    Ints codes[kMostRounded];
    for (int i = 0; i < size; i++) {
      weights[i] = load_some(t.weights + i * t.stride + first, count);
      shifts[i] = load_some(t.shifts + i * t.stride + first, count);
      extreme = abs(weights[i] + shifts[i]) > abs(extreme) ? weights[i] + shifts[i] : extreme;
    }
    Floats best = {}, least = splat(kInfinity);
    const auto try_scale = [&](Floats wanted) {
      const Floats scale = round_to_half(wanted), cost = round_in_turn(t, weights, shifts, scale, codes, misses);
      best = cost < least ? scale : best;
      least = min(cost, least);
    };
    for (int trial = 0; trial < kWide; trial++)
      try_scale(extreme / (trial < kOnLongerSide ? kInt4Levels[0] * (1.213f - 0.0236f * trial)
                                                 : kInt4Levels[15] * (0.891f + 0.0364f * (trial - kOnLongerSide))));
    const Floats middle = best;
    for (int trial = 0; trial < kClose; trial++)
      try_scale(middle * (1 + 0.004f * (trial - (kClose - 1) / 2.0f)));
    round_in_turn(t, weights, shifts, best, codes, misses);
    Half halves[kLanes];
    store(halves, best);
    __builtin_memcpy(t.scales + first, halves, count * sizeof(Half));
    for (int i = 0; i < size; i++) {
      store_some(t.misses + i * t.stride + first, count, misses[i]);
      for (int lane = 0; lane < count; lane++)
        t.indices[i * t.stride + first + lane] = uint8_t(codes[i][lane]);
    }
  }
}

void widen(const void* source, int format, int n, float* out) {
  const Half* halves = (const Half*)source;
  if (format == TSLLM_F32) {
    __builtin_memcpy(out, source, n * sizeof(float));
  } else if (format == TSLLM_BF16) {
    for (int i = 0; i < n; i++)
      write(out + i, uint32_t(halves[i].bits) << 16);
  } else {
    for (int i = 0; i < n; i += kLanes) {
      Half some[kLanes] = {};
      __builtin_memcpy(some, halves + i, min(kLanes, n - i) * sizeof(Half));
      store_some(out + i, n - i, load(some));
    }
  }
}

} // namespace
} // namespace tsllm
