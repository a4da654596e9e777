// The two products of a low-rank adapter. Its weights lie unpadded in the rank, so they take their own size.
// As in linear.h, a row's result does not depend on the rows beside it.
#pragma once

namespace tsllm {
namespace {

struct Bf16 {
  uint16_t bits;
};

INLINE Floats load(const Bf16* p) {
  typedef uint16_t Narrow __attribute__((vector_size(kLanes * sizeof(uint16_t))));
  return (Floats)(__builtin_convertvector(read<Narrow>(p), Words) << 16);
}

INLINE Floats load(const int8_t* p) {
  Ints wide;
  UNROLLED (i, kLanes) // as a conversion of vectors, GCC would not see that this is one instruction
    wide[i] = p[i];
  return to_floats(wide);
}

// Calls f with the weights, as pointers of their type, and with the number of rows as a constant.
template <class F> INLINE void with_weights(const AdapterTask& task, const void* weights, F f) {
  with_count<kAdapterRows>(task.rows, [&](auto rows) {
    switch (task.adapter->format) {
    case TSLLM_F32: return f((const float*)weights, rows);
    case TSLLM_F16: return f((const Half*)weights, rows);
    case TSLLM_INT8: return f((const int8_t*)weights, rows);
    default: return f((const Bf16*)weights, rows);
    }
  });
}

// A lane is an input, and kLanes sums are folded across their lanes at once.
template <class T, int R>
__attribute__((noinline)) void down_tile(const AdapterTask& task, const T* down, int width, Count<R>) {
  constexpr int C = kLanes / kAdapterRows * (R < 3 && kLanes > 8 ? 2 : 1),
                kLines = ceil_div(C * kLanes * sizeof(T), kLine);
  const int rank = task.adapter->rank;
  for (int first = 0; first < rank; first += C) {
    const T* weights[C];
    UNROLLED (c, C)
      weights[c] = down + size_t(min(first + c, rank - 1)) * width;
    const uint8_t* ahead = (const uint8_t*)(first + C < rank ? down + size_t(first + C) * width : task.next);
    Floats sums[kLanes] = {};
    for (int k = 0; k < width; k += kLanes, ahead += C * kLanes * sizeof(T)) {
      UNROLLED (line, kLines)
        prefetch(ahead + line * kLine);
      UNROLLED (c, C) {
        const Floats w = load(weights[c] + k);
        UNROLLED (r, R)
          sums[r * C + c] = fma(w, load(task.in[r] + k), sums[r * C + c]);
      }
    }
    float folded[kLanes];
    store(folded, fold_each(sums, [](Floats a, Floats b) { return a + b; }));
    UNROLLED (r, R)
      for (int c = 0; c < min(C, rank - first); c++)
        task.out[r][first + c] = folded[r * C + c] * task.adapter->scales[first + c];
  }
}

void adapter_down(const AdapterTask& task, int blocks) {
  with_weights(task, task.adapter->down, [&](auto down, auto rows) { down_tile(task, down, blocks * kBlock, rows); });
}

// A lane is an output.
template <class T, int R> __attribute__((noinline)) void up_tile(const AdapterTask& task, const T* up, Count<R>) {
  constexpr int C = 2, kLines = ceil_div(C * kLanes * sizeof(T), kLine);
  const int rank = task.adapter->rank;
  for (int column = 0; column < kPanel; column += C * kLanes) {
    Floats sums[R][C] = {};
    for (int i = 0; i < rank; i++) {
      const T* weights = up + i * kPanel + column;
      UNROLLED (line, kLines)
        prefetch((const uint8_t*)(weights + rank * kPanel) + line * kLine);
      UNROLLED (c, C) {
        const Floats w = load(weights + c * kLanes);
        UNROLLED (r, R)
          sums[r][c] = fma(w, splat(task.in[r][i]), sums[r][c]);
      }
    }
    UNROLLED (r, R)
      UNROLLED (c, C) {
        float* out = task.out[r] + column + c * kLanes;
        store(out, fma(sums[r][c], splat(task.scales[r]), load(out)));
      }
  }
}

void adapter_up(const AdapterTask& task, int panel) {
  with_weights(task, task.adapter->up,
               [&](auto up, auto rows) { up_tile(task, up + size_t(panel) * task.adapter->rank * kPanel, rows); });
}

} // namespace
} // namespace tsllm
