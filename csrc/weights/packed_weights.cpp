#include "weights/packed_weights.h"

#include "runtime/node_memory.h"
#include "weights/matrix.h"

namespace tsllm {

static Matrix shaped(const Kernels& kernels, const tsllm_packed_config& c) {
  require(c.format >= TSLLM_F32 && c.format <= TSLLM_INT6, "no such weight format");
  require(c.count > 0 && c.count <= 1 << 12, "packed weights have 1 to 4096 matrices");
  require(c.outputs > 0 && c.outputs <= 1 << 30 && c.inputs > 0 && c.inputs <= 1 << 24,
          "a matrix has 1 to 2^30 outputs, and 1 to 2^24 inputs");
  const int blocks = ceil_div(c.inputs, kBlock);
  require(c.group == 1 || (is_quantized(c.format) && c.group > 1 && blocks % c.group == 0),
          "a row is not whole groups");
  require(c.format != TSLLM_INT6 || c.group == 1, "six-bit weights have two scales for each block");
  require(c.format != TSLLM_INT8_ROTATED || c.group == rotated_group(blocks),
          "rotated weights have a scale for each pair of blocks, or for each of an odd number");
  const int format = c.format == TSLLM_BF16_DOT && !kernels.bf16_dots ? TSLLM_BF16 : c.format;
  const size_t panel_bytes = blocks / c.group * cell_bytes(format, c.group) + trailer_bytes(format);
  return {nullptr, nullptr, nullptr, panel_bytes, format, ceil_div(c.outputs, kPanel), blocks, c.group};
}

PackedWeights::PackedWeights(Runtime runtime, const tsllm_packed_config& c)
    : runtime(runtime), count(c.count), outputs(c.outputs), inputs(c.inputs), shape_(shaped(runtime.kernels, c)),
      cells_(take_panels(runtime.arena, runtime.pool.spanning(), count, shape_.panels, shape_.panel_bytes)) {
  std::copy_n(c.levels ? c.levels : kInt4Levels, std::size(levels_), levels_);
  note_small_levels(shape_, levels_);
  runtime.arena.weight_bytes += count * matrix_bytes(shape_);
  shape_.streams = runtime.arena.weight_bytes > cached_weight_bytes(runtime.pool.threads());
}

Matrix PackedWeights::matrix(int index) const {
  Matrix m = shape_;
  m.cells = cells_.get() + index * matrix_bytes(m);
  m.levels = levels_;
  m.bias = bias_.empty() ? nullptr : &bias_[size_t(index) * m.panels * kPanel];
  return m;
}

void PackedWeights::set_rows(int64_t first_row, int rows, const void* values, const void* scales) {
  require(first_row >= 0 && rows >= 0 && rows <= int64_t(count) * outputs - first_row, "rows outside the matrix");
  const size_t row_scales = shape_.blocks / shape_.group * scale_count(shape_.format);
  require((row_scales > 0) == (scales != nullptr), "quantized weights, and no others, come with scales");
  runtime.pool.run(ceil_div(rows, kPanel), [&](int task, int) {
    for (int row = task * kPanel; row < std::min(rows, (task + 1) * kPanel); row++)
      write_output(runtime.kernels, matrix(int((first_row + row) / outputs)), int((first_row + row) % outputs), inputs,
                   (const uint8_t*)values + row * row_bytes(shape_.format, inputs),
                   scales ? (const Half*)scales + row * row_scales : nullptr);
  });
}

void PackedWeights::set_bias(const float* values, int64_t size) {
  require(size == int64_t(count) * outputs, "a bias needs one value for each output");
  const size_t padded = size_t(panels()) * kPanel;
  bias_.assign(count * padded, 0);
  for (size_t index = 0; index < size_t(count); index++)
    std::copy_n(values + index * outputs, outputs, &bias_[index * padded]);
}

void PackedWeights::set_adapter(int number, const tsllm_adapter& a) {
  require(count == 1, "only a single matrix takes an adapter");
  require(number > 0 && number <= 1 << 16, "an adapter's number is 1 to 2^16");
  require(a.down && a.up && a.scales && a.rank > 0 && a.rank <= 1 << 12,
          "an adapter has two matrices, of rank 1 to 4096");
  require(a.format >= TSLLM_F32 && a.format <= TSLLM_INT8, "an adapter's weights are floats or int8");
  adapters_.resize(std::max(adapters_.size(), size_t(number) + 1));
  adapters_[number] = a;
  largest_rank_ = std::max(largest_rank_, a.rank);
}

void PackedWeights::remove_adapter(int number) {
  if (!adapter(number))
    return;
  adapters_[number] = {};
  largest_rank_ = 0;
  for (const tsllm_adapter& each : adapters_)
    largest_rank_ = std::max(largest_rank_, each.rank);
}

} // namespace tsllm
