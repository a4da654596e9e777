#include "model/single_ops.h"

#include "runtime/tasks.h"
#include "weights/matrix.h"
#include "weights/products.h"

namespace tsllm {

void read_rows(const PackedWeights& packed, const int64_t* rows, int count, float* out) {
  for (int i = 0; i < count; i++)
    require(rows[i] >= 0 && rows[i] < int64_t(packed.count) * packed.outputs, "an index is outside the embedding");
  const int width = round_up(packed.inputs, kBlock);
  for_each_row(packed.runtime.pool, count, [&](int i) {
    read_output(packed.runtime.kernels, packed.matrix(int(rows[i] / packed.outputs)), int(rows[i] % packed.outputs), 0,
                width, out + size_t(i) * width);
  });
}

void multiply_groups(const PackedWeights& packed, int first_matrix, int matrices, const int64_t* counts, int rows,
                     const float* x, float* out) {
  require(first_matrix >= 0 && matrices >= 0 && matrices <= packed.count - first_matrix,
          "no such matrix in the packed");
  require(rows >= 0 && rows <= 1 << 24, "too many rows");
  const Runtime runtime = packed.runtime;
  const Kernels& kernels = runtime.kernels;
  runtime.scratch.reset();
  RowGroups groups(kernels, take_activations(runtime, packed, 0));
  int* tiled_rows = runtime.scratch.take<int>(rows);
  for (int index = 0; index < matrices; index++) {
    const int left = rows - groups.rows;
    require(!counts || (counts[index] >= 0 && counts[index] <= left), "the counts exceed the rows");
    const int count = counts ? int(counts[index]) : left;
    for (int row = 0; row < count; row++)
      tiled_rows[groups.rows + row] = groups.tiled_rows + row;
    groups.add(first_matrix + index, count);
  }
  require(groups.rows == rows, "the counts fall short of the rows");

  const Activations input = take_activations(runtime, packed, groups.tiled_rows);
  for_each_row(runtime.pool, rows, [&](int row) {
    const int width = input.blocks * kBlock;
    kernels.write_row(input, tiled_rows[row], x + size_t(row) * width, nullptr, width, 0);
  });
  const int panels = packed.panels();
  const Buffer to = {out, size_t(panels) * kPanel};
  runtime.pool.run_sweeps({{int(groups.chunks.size()), panels}}, [&](int task, int) {
    const RowGroups::Chunk& chunk = groups.chunks[task / panels];
    const Matrix m = packed.matrix(chunk.matrix);
    const int panel = task % panels;
    kernels.linear(
        {&m, panel, input, chunk.first_tiled, chunk.rows, to[chunk.first] + panel * kPanel, to.stride, false});
  });
}

// Activations that have one block in a row are plain floats, in tiles of any size.
void activate(Runtime runtime, const tsllm_activation& activation, float* x, int64_t size) {
  constexpr int64_t kPiece = 1 << 13;
  require(size >= 0 && size % kBlock == 0 && size / kPiece < 1 << 30, "an activation takes whole blocks");
  runtime.pool.run(int((size + kPiece - 1) / kPiece), [&](int task, int) {
    float* piece = x + task * kPiece;
    const int blocks = int(std::min(kPiece, size - task * kPiece) / kBlock);
    runtime.kernels.write_gated({piece, 1, kFloats}, 0, blocks, 0, piece, nullptr, activation);
  });
}

void cache_and_attend(KvCache& cache, const tsllm_step& step, const tsllm_attend_call& a) {
  const tsllm_cache_config& c = cache.config;
  const Runtime runtime = cache.runtime;
  const Scoring scoring = {a.layer, 0, a.window, a.softcap, a.sinks};
  Batch batch;
  batch.read(step);
  cache.check(batch, scoring);
  runtime.scratch.reset();
  const int width = c.heads * c.head_dim;
  const Buffer queries = Buffer::take(runtime.scratch, batch.size(), width);
  for_each_row(runtime.pool, batch.size(), [&](int row) {
    const auto at = [row](const tsllm_heads& x, int head) {
      return x.data + row * x.token_stride + head * x.head_stride;
    };
    for (int head = 0; head < c.heads; head++)
      runtime.kernels.normalize(queries[row] + head * c.head_dim, at(a.queries, head), nullptr, c.head_dim, 0, a.scale,
                                false);
    cache.prepare_queries(queries[row]);
    for (int head = 0; a.keys.data && head < c.kv_heads; head++)
      cache.write(batch, scoring, row, head, at(a.keys, head), at(a.values, head));
  });
  cache.attend(batch, scoring, queries, {a.out, size_t(width)});
}

} // namespace tsllm
