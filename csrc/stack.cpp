#include "stack.h"

#include "matrix.h"

namespace tsllm {

static Matrix shaped(int format, int count, int outputs, int inputs) {
  require(format >= TSLLM_F32 && format <= TSLLM_INT4, "no such weight format");
  require(count > 0 && count <= 1 << 12, "a stack has 1 to 4096 matrices");
  require(outputs > 0 && outputs <= 1 << 24 && inputs > 0 && inputs <= 1 << 24, "a matrix's sizes are 1 to 2^24");
  return {nullptr, nullptr, format, ceil_div(outputs, kStrip), ceil_div(inputs, kBlock)};
}

Stack::Stack(Runtime runtime, int format, int count, int outputs, int inputs)
    : runtime(runtime), count(count), outputs(outputs), inputs(inputs), shape_(shaped(format, count, outputs, inputs)),
      cells_(runtime.arena.take(count * matrix_bytes(shape_))) {}

Matrix Stack::matrix(int index) const {
  Matrix m = shape_;
  m.cells = cells_.get() + index * matrix_bytes(m);
  m.bias = bias_.empty() ? nullptr : &bias_[size_t(index) * m.strips * kStrip];
  return m;
}

void Stack::set_rows(int64_t first_row, int rows, const void* values, const void* scales) {
  require(first_row >= 0 && rows >= 0 && rows <= int64_t(count) * outputs - first_row, "rows outside the matrix");
  require(quantized() == (scales != nullptr), "quantized weights, and no others, come with scales");
  runtime.pool.run(ceil_div(rows, kStrip), [&](int task, int) {
    for (int row = task * kStrip; row < std::min(rows, (task + 1) * kStrip); row++)
      write_output(runtime.kernels, matrix(int((first_row + row) / outputs)), int((first_row + row) % outputs), inputs,
                   (const uint8_t*)values + row * row_bytes(shape_.format, inputs),
                   scales ? (const Half*)scales + size_t(row) * shape_.blocks : nullptr);
  });
}

void Stack::set_bias(const float* values, int64_t size) {
  require(size == int64_t(count) * outputs, "a bias needs one value for each output");
  const size_t padded = size_t(strips()) * kStrip;
  bias_.assign(count * padded, 0);
  for (size_t index = 0; index < size_t(count); index++)
    std::copy_n(values + index * outputs, outputs, &bias_[index * padded]);
}

} // namespace tsllm
