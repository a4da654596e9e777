#include "stack.h"

#include "matrix.h"
#include "tasks.h"

namespace tsllm {
namespace {

Matrix shaped(int format, int count, int outputs, int inputs) {
  require(format >= TSLLM_F32 && format <= TSLLM_INT4, "no such weight format");
  require(count > 0 && count <= 1 << 12, "a stack has 1 to 4096 matrices");
  require(outputs > 0 && outputs <= 1 << 24 && inputs > 0 && inputs <= 1 << 24, "a matrix's sizes are 1 to 2^24");
  return {nullptr, nullptr, format, ceil_div(outputs, kStrip), ceil_div(inputs, kBlock)};
}

} // namespace

Stack::Stack(Runtime runtime, Scratch& scratch, int format, int count, int outputs, int inputs)
    : runtime_(runtime), scratch_(scratch), count_(count), outputs_(outputs), inputs_(inputs),
      first_(shaped(format, count, outputs, inputs)), pages_(count * matrix_bytes(first_)) {
  first_.cells = pages_.take<uint8_t>(count * matrix_bytes(first_));
}

Matrix Stack::matrix(int index) const {
  Matrix m = first_;
  m.cells += index * matrix_bytes(first_);
  return m;
}

void Stack::set_rows(int64_t first_row, int rows, const void* values, const void* scales) {
  require(first_row >= 0 && rows >= 0 && rows <= int64_t(count_) * outputs_ - first_row, "rows outside the matrix");
  require(is_quantized(first_.format) == (scales != nullptr), "quantized weights, and no others, come with scales");
  runtime_.pool.run(ceil_div(rows, kStrip), [&](int task, int) {
    for (int row = task * kStrip; row < std::min(rows, (task + 1) * kStrip); row++)
      write_output(runtime_.kernels, matrix(int((first_row + row) / outputs_)), int((first_row + row) % outputs_),
                   inputs_, (const uint8_t*)values + row * row_bytes(first_.format, inputs_),
                   scales ? (const Half*)scales + size_t(row) * first_.blocks : nullptr);
  });
}

void Stack::read_rows(const int64_t* rows, int count, float* out) const {
  for (int i = 0; i < count; i++)
    require(rows[i] >= 0 && rows[i] < int64_t(count_) * outputs_, "an index is outside the embedding");
  for_each_row(runtime_.pool, count, [&](int i) {
    read_output(runtime_.kernels, matrix(int(rows[i] / outputs_)), int(rows[i] % outputs_),
                out + size_t(i) * first_.blocks * kBlock);
  });
}

void Stack::multiply(int first_matrix, int matrices, const int64_t* counts, int rows, const float* x, float* out) {
  require(first_matrix >= 0 && matrices >= 0 && matrices <= count_ - first_matrix, "no such matrix in the stack");
  require(rows >= 0 && rows <= 1 << 24, "too many rows");
  const Kernels& kernels = runtime_.kernels;
  Activations input = {nullptr, first_.blocks, is_quantized(first_.format)};
  auto& chunks = scratch_.chunks;
  auto& input_rows = scratch_.input_rows;
  chunks.clear();
  input_rows.clear();
  int padded_rows = 0;
  for (int index = 0; index < matrices; index++) {
    const int done = int(input_rows.size());
    require(!counts || (counts[index] >= 0 && counts[index] <= rows - done), "the counts exceed the rows");
    const int count = counts ? int(counts[index]) : rows - done;
    if (count == 0)
      continue;
    for (int row = 0, chunk = chunk_rows(kernels, input, count); row < count; row += chunk)
      chunks.push_back({first_matrix + index, padded_rows + row, done + row, std::min(chunk, count - row)});
    for (int row = 0; row < count; row++)
      input_rows.push_back(padded_rows + row);
    padded_rows += round_up(count, tile_rows(kernels, input));
  }
  require(int(input_rows.size()) == rows, "the counts fall short of the rows");

  const size_t lines = size_t(padded_rows) * input.blocks * sizeof(FloatBlock) / kLine;
  if (scratch_.activations.size() < lines)
    scratch_.activations.resize(lines);
  input.data = scratch_.activations.data();
  for_each_row(runtime_.pool, rows, [&](int row) {
    kernels.write_row(input, input_rows[row], x + size_t(row) * input.blocks * kBlock, nullptr, inputs_, 0);
  });

  const int strips = first_.strips;
  const size_t stride = size_t(strips) * kStrip;
  runtime_.pool.run(int(chunks.size()) * strips, [&](int task, int) {
    const Scratch::Chunk& chunk = chunks[task / strips];
    const Matrix m = matrix(chunk.matrix);
    const int strip = task % strips;
    kernels.linear({&m, strip, input, chunk.first_input, chunk.rows, out + chunk.first_output * stride + strip * kStrip,
                    stride, false});
  });
}

} // namespace tsllm
