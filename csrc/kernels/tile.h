// What the tiles of every product share. A tile is a few rows of activations times a few vectors of a panel's outputs.
// Each output adds its products in input order whatever the tile's shape, so a row's result does not depend on its
// neighbours.
//
// A method is a class of tiles, which run_tiles() takes as a parameter. It has:
//   kRows                the most rows in a tile
//   kWidth               the inputs in a step of its loop
//   vectors(rows)        how many vectors of outputs a tile of so many rows takes
//   prefetches(C)        how often a step of a tile with C vectors advances the prefetcher
//   run<R, C, Ahead>(t)  the tile itself, with a prefetcher of that type
#pragma once

namespace tsllm {
namespace {

#if defined(__AVX2__) && !defined(TSLLM_AMX)
constexpr bool kMayStream = true;
#else
constexpr bool kMayStream = false;
#endif

// Asks for the weights that come next, a line with each part of the work.
struct Prefetcher {
  const uint8_t* next;
  int step;
  // Bytes ahead that cover memory's latency when a panel is read only once. Further measured no faster.
  static constexpr int distance(int format) { return is_quantized(format) ? 2048 : 1024; }
  INLINE void advance() {
    prefetch(next);
    next += step;
  }
};

// The same for a matrix that streams. The hint keeps its lines out of the third-level cache.
struct StreamingPrefetcher : Prefetcher {
  static constexpr int distance(int) { return 8192; }
  INLINE void advance() {
    __builtin_prefetch(next, 0, 0);
    next += step;
  }
};

// Walks the quantized weights of a panel, step by step.
struct Cells {
  const uint8_t* next;
  const Half* scales; // of the step that was last taken, with any offsets kPanel further on
  int left, steps;    // until the next cell, and in each
  int header_bytes;

  INLINE const uint8_t* take(int bytes) {
    if (left-- == 0) {
      scales = (const Half*)next;
      next += header_bytes;
      left = steps - 1;
    }
    next += bytes;
    return next - bytes;
  }
  INLINE bool have_offsets() const { return header_bytes > int(kPanel * sizeof(Half)); }
};

struct Tile {
  const LinearTask* task;
  Cells cells;
  const uint8_t* input;
  int steps;
  int row, column; // within the task and its panel
  Prefetcher ahead;
  // Where the inputs come in slices: the sums of those before and those so far, as [row][kPanel]; null at the ends.
  const float* before;
  float* so_far;
};

template <int R, int C> INLINE void start(const Tile& t, Floats (&sums)[R][C]) {
  UNROLLED (r, R)
    UNROLLED (c, C)
      sums[r][c] = t.before ? load(t.before + (t.row + r) * kPanel + t.column + c * kLanes) : Floats{};
}

// The sums are yet to be multiplied by `factor`.
template <int R, int C> INLINE void finish(const Tile& t, const Floats (&sums)[R][C], float factor = 1) {
  const int row = t.row, column = t.column;
  if (float* so_far = t.so_far) {
    UNROLLED (r, R)
      UNROLLED (c, C)
        store(so_far + (row + r) * kPanel + column + c * kLanes, sums[r][c]);
    return;
  }
  const LinearTask task = *t.task; // a copy that the stores below cannot change, so that it is read once
  const float* biases = task.matrix->bias;
  Floats bias[C];
  UNROLLED (c, C)
    bias[c] = biases ? load(biases + task.panel * kPanel + column + c * kLanes) : Floats{};
  UNROLLED (r, R) {
    const Target target = task.targets ? task.targets[row + r] : Target{row + r, task.scale};
    float* out = task.out + target.row * task.out_stride + column;
    UNROLLED (c, C) {
      const Floats y = (sums[r][c] * factor + bias[c]) * target.scale;
      store(out + c * kLanes, task.accumulate ? y + load(out + c * kLanes) : y);
    }
  }
}

template <class Method> INLINE int passes_of(int rows) {
  return ceil_div(rows, Method::kRows) * (kPanel / kLanes / Method::vectors(min(rows, Method::kRows)));
}

// Runs the task's rows over the weights of `tile`. Meanwhile the passes prefetch `bytes` from tile.ahead.next on, each
// its share, so that memory stays busy throughout.
template <class Method, class Ahead = Prefetcher, int kMostRows = Method::kRows>
INLINE void run_tiles(Tile tile, int bytes) {
  constexpr int kRows = Method::kRows;
  const int rows = tile.task->rows, share = bytes / passes_of<Method>(rows);
  const size_t tile_bytes = kRows * tiled_row_bytes(tile.task->input);
  tile.ahead.step = ceil_div(share, tile.steps * Method::prefetches(Method::vectors(min(rows, kRows))));
  for (tile.row = 0; tile.row < rows; tile.row += kRows, tile.input += tile_bytes)
    with_count<kMostRows>(rows - tile.row, [&](auto count) {
      constexpr int R = decltype(count)::value, C = Method::vectors(R);
      for (tile.column = 0; tile.column < kPanel; tile.column += C * kLanes, tile.ahead.next += share)
        Method::template run<R, C, Ahead>(tile);
    });
}

INLINE const uint8_t* panel_of(const LinearTask& task) {
  return task.matrix->cells + task.panel * task.matrix->panel_bytes;
}
INLINE const uint8_t* next_panel(const LinearTask& task) {
  return task.next ? task.next : panel_of(task) + task.matrix->panel_bytes;
}

// A tile at the start of the task's rows and of its panel, for steps of so many inputs.
INLINE Tile first_tile(const LinearTask& task, int width) {
  const Matrix& m = *task.matrix;
  const int blocks = width / kBlock, header_bytes = int(cell_bytes(m.format, 0));
  const uint8_t* input = (const uint8_t*)task.input.data + task.first_row * tiled_row_bytes(task.input);
  return {&task, {panel_of(task), nullptr, 0, m.group / blocks, header_bytes}, input, m.blocks / blocks, 0, 0, {}, {},
          {}};
}

template <class Ahead = Prefetcher> INLINE const uint8_t* first_prefetched(const LinearTask& task, int passes) {
  const int distance = Ahead::distance(task.matrix->format);
  if (passes > 1)
    return next_panel(task);
  for (Ahead ahead = {Prefetcher{task.next, kLine}}; task.next && ahead.next < task.next + distance;)
    ahead.advance();
  return panel_of(task) + distance;
}

template <class Method, class Ahead, int kMostRows> INLINE void run_whole_with(const LinearTask& task) {
  Tile tile = first_tile(task, Method::kWidth);
  tile.ahead.next = first_prefetched<Ahead>(task, passes_of<Method>(task.rows));
  run_tiles<Method, Ahead, kMostRows>(tile, int(task.matrix->panel_bytes));
}

// Each tile goes through the whole panel. One row always waits for memory, and more do only if the method `kIsFast`.
template <class Method, bool kIsFast = false> void run_whole(const LinearTask& task) {
  if constexpr (kMayStream)
    if (task.matrix->streams && (kIsFast || task.rows == 1))
      return run_whole_with<Method, StreamingPrefetcher, kIsFast ? Method::kRows : 1>(task);
  run_whole_with<Method, Prefetcher, Method::kRows>(task);
}

} // namespace
} // namespace tsllm
