#include "weights/matrix.h"

#include <algorithm>
#include <cmath>
#include <cstring>

namespace tsllm {
namespace {

// Where one output's data lies in a cell.
struct Column {
  uint8_t* scale; // and any offset, kPanel halves on
  uint8_t* units; // kPanel units apart
  uint8_t* words; // of the bits above the fourth, if the format has any; kPanel words apart
};

constexpr int kNibbleBytes = kBlock / 2, kWordBytes = 4;

bool has_nibbles(int format) { return is_quantized(format) && !is_8_bit(format); }
int bytes_in_units(int format) { return has_nibbles(format) ? kNibbleBytes : value_bytes(format); }

int unit_of(const Kernels& kernels, int format) {
  return is_quantized(format) ? kernels.int_unit_bytes : unit_bytes(format);
}

Column column_of(const Matrix& m, int unit, int output, int block) {
  uint8_t* cell = m.cells + output / kPanel * m.panel_bytes + block / m.group * cell_bytes(m.format, m.group);
  const int lane = output % kPanel;
  uint8_t* values = cell + cell_bytes(m.format, block % m.group);
  return {cell + lane * sizeof(Half), values + lane * unit, values + kPanel * kNibbleBytes + lane * kWordBytes};
}

// Indices in input order, two a byte, become a unit: the first half in its low nibbles, and the rest in its high ones.
template <class Unit> Unit to_int4_unit(Unit in_order) {
  constexpr int kHalf = 4 * sizeof(Unit);
  const auto spread = [](uint64_t half) {
    half = (half | half << 16) & 0x0000ffff0000ffff;
    half = (half | half << 8) & 0x00ff00ff00ff00ff;
    return Unit((half | half << 4) & 0x0f0f0f0f0f0f0f0f);
  };
  return spread(in_order & ((Unit(1) << kHalf) - 1)) | spread(in_order >> kHalf) << 4;
}

template <class Unit> void scatter(const Column& column, const uint8_t* values, int format, uint8_t flip) {
  const int in_units = bytes_in_units(format);
  for (int at = 0; at < in_units; at += sizeof(Unit)) {
    Unit unit;
    std::memcpy(&unit, values + at, sizeof unit);
    unit = has_nibbles(format) ? to_int4_unit(unit) : Unit(unit ^ 0x0101010101010101u * flip);
    std::memcpy(column.units + at * kPanel, &unit, sizeof unit);
  }
  for (int at = 0; in_units + at < value_bytes(format); at += kWordBytes)
    std::memcpy(column.words + at * kPanel, values + in_units + at, kWordBytes);
}

template <class Unit> void gather(uint8_t* values, const Column& column, int format) {
  const int in_units = bytes_in_units(format);
  for (int at = 0; at < in_units; at += sizeof(Unit))
    std::memcpy(values + at, column.units + at * kPanel, sizeof(Unit));
  for (int at = 0; in_units + at < value_bytes(format); at += kWordBytes)
    std::memcpy(values + in_units + at, column.words + at * kPanel, kWordBytes);
}

// The level of input i, from a block's gathered bytes.
int level_of(const Matrix& m, const uint8_t* bytes, int unit, int i) {
  const int low = bytes[(i / 2 & -unit) + (i & (unit - 1))] >> (i & unit ? 4 : 0) & 15, more = bits_of(m.format) - 4;
  if (!more)
    return m.levels[low];
  const int bit = i / 4 * more, high = bytes[kNibbleBytes + bit / 8 * kWordBytes + i % 4] >> bit % 8;
  return lowest_level(m.format) + (low | (high & ((1 << more) - 1)) << 4);
}

// Calls f with an integer of so many bytes.
template <class F> void with_unit(int bytes, F f) {
  bytes == 2 ? f(uint16_t{}) : bytes == 4 ? f(uint32_t{}) : f(uint64_t{});
}

uint8_t int8_flip(const Kernels& kernels, int format) {
  return is_8_bit(format) && kernels.unsigned_weights ? 0x80 : 0;
}

float& int16_scale(const Matrix& m, int output) {
  return ((float*)(m.cells + (output / kPanel + 1) * m.panel_bytes) - kPanel)[output % kPanel];
}

// A weight that is not finite makes the scale NaN, and so its output.
void write_int16_output(const Matrix& m, int output, int columns, const float* weights) {
  float largest = 1e-30f;
  bool is_finite = true;
  for (int i = 0; i < columns; i++)
    largest = std::max(largest, std::fabs(weights[i])), is_finite &= std::isfinite(weights[i]);
  int16_scale(m, output) = is_finite ? largest / kLargestInt16Weight : NAN;
  const float inverse = kLargestInt16Weight / largest;
  for (int block = 0; block < m.blocks; block++) {
    int16_t values[kBlock] = {};
    for (int i = 0; is_finite && i < std::min(kBlock, columns - block * kBlock); i++) {
      const float scaled = weights[block * kBlock + i] * inverse;
      values[i] = int16_t(scaled + std::copysign(0.5f, scaled));
    }
    scatter<uint32_t>(column_of(m, 4, output, block), (const uint8_t*)values, m.format, 0);
  }
}

void read_block(const Kernels& kernels, const Matrix& m, int output, int block, float* out) {
  const int unit = unit_of(kernels, m.format);
  const Column column = column_of(m, unit, output, block);
  alignas(float) uint8_t bytes[sizeof(FloatBlock)];
  with_unit(unit, [&](auto kind) { gather<decltype(kind)>(bytes, column, m.format); });
  if (m.format == TSLLM_INT16) {
    int16_t values[kBlock];
    std::memcpy(values, bytes, sizeof values);
    std::transform(values, values + kBlock, out, [&](int16_t value) { return value * int16_scale(m, output); });
    return;
  }
  if (!is_quantized(m.format))
    return kernels.widen(bytes, m.format == TSLLM_BF16_DOT ? TSLLM_BF16 : m.format, kBlock, out);
  const uint8_t flip = int8_flip(kernels, m.format);
  float factors[2] = {};
  for (int i = 0; i < scale_count(m.format); i++)
    kernels.widen(column.scale + i * kPanel * sizeof(Half), TSLLM_F16, 1, factors + i);
  for (int i = 0; i < kBlock; i++) {
    const int level = has_nibbles(m.format) ? level_of(m, bytes, unit, i) : int8_t(bytes[i] ^ flip);
    out[i] = m.format == TSLLM_INT6 ? factors[2 * i / kBlock] * level : factors[0] * level + factors[1];
  }
  if (m.format == TSLLM_INT8_ROTATED)
    kernels.rotate_blocks(out, 1, true);
}

} // namespace

void note_small_levels(Matrix& m, const int8_t* levels) {
  if (!has_nibbles(m.format))
    return;
  const int bits = bits_of(m.format);
  const int lowest = bits == 4 ? *std::min_element(levels, levels + 16) : lowest_level(m.format);
  const int highest = bits == 4 ? *std::max_element(levels, levels + 16) : lowest + (1 << bits) - 1;
  for (int zero_point = std::max(1, -lowest); zero_point + std::max(0, highest) <= kLargestSmallLevel; zero_point++)
    if (kZeroPoints % zero_point == 0) {
      m.zero_point = zero_point, m.largest = zero_point + highest;
      return;
    }
}

void write_output(const Kernels& kernels, const Matrix& m, int output, int columns, const uint8_t* values,
                  const Half* scales) {
  if (m.format == TSLLM_INT16)
    return write_int16_output(m, output, columns, (const float*)values);
  const int bytes = value_bytes(m.format), unit = unit_of(kernels, m.format);
  const uint8_t flip = int8_flip(kernels, m.format);
  for (int block = 0; block < m.blocks; block++) {
    const Column column = column_of(m, unit, output, block);
    const uint8_t* source = values + size_t(block) * bytes;
    uint8_t padded[sizeof(FloatBlock)];
    if (const size_t left = row_bytes(m.format, columns) - size_t(block) * bytes; left < size_t(bytes)) {
      std::memset(padded, 0, sizeof padded);
      source = (const uint8_t*)std::memcpy(padded, source, left);
    }
    for (int i = 0, count = scale_count(m.format); i < count; i++)
      std::memcpy(column.scale + i * kPanel * sizeof(Half), scales + block / m.group * count + i, sizeof(Half));
    with_unit(unit, [&](auto kind) { scatter<decltype(kind)>(column, source, m.format, flip); });
  }
}

void read_output(const Kernels& kernels, const Matrix& m, int output, int first_column, int columns, float* out) {
  const int end = first_column + columns;
  for (int block = first_column / kBlock; block * kBlock < end; block++) {
    float values[kBlock];
    read_block(kernels, m, output, block, values);
    const int from = std::max(first_column, block * kBlock), to = std::min(end, (block + 1) * kBlock);
    std::copy_n(values + from % kBlock, to - from, out + (from - first_column));
  }
}

void quantize_rows(Runtime runtime, const void* source, int source_format, int rows, int columns, int format, int group,
                   uint8_t* values, Half* scales) {
  require(source_format >= TSLLM_F32 && source_format <= TSLLM_BF16, "only float weights can be quantized");
  require(is_8_bit(format) || format == TSLLM_INT4, "weights are quantized to int8 or int4");
  require(rows >= 0 && columns > 0, "a matrix needs at least one column");
  constexpr int kRows = 16; // in a task
  const int blocks = ceil_div(columns, kBlock);
  require(group > 0 && group <= kMostRounded / kBlock && blocks % group == 0, "a row is not groups of 1 to 8 blocks");
  const int groups = blocks / group;
  const size_t width = size_t(blocks) * kBlock, per_thread = kRows * width;
  std::vector<float> wide(runtime.pool.threads() * per_thread);
  std::vector<int8_t> all_codes(wide.size());
  std::atomic<bool> finite{true};
  runtime.pool.run(ceil_div(rows, kRows), [&](int task, int thread) {
    const size_t first = size_t(task) * kRows, count = std::min<size_t>(kRows, rows - first);
    float* x = &wide[thread * per_thread];
    int8_t* codes = &all_codes[thread * per_thread];
    for (size_t row = 0; row < count; row++) {
      runtime.kernels.widen((const uint8_t*)source + (first + row) * row_bytes(source_format, columns), source_format,
                            columns, x + row * width);
      std::fill(x + row * width + columns, x + (row + 1) * width, 0.0f);
    }
    if (format == TSLLM_INT8_ROTATED)
      runtime.kernels.rotate_blocks(x, int(count) * blocks, false);
    int bad = 0;
    for (size_t i = 0; i < count * width; i++)
      bad |= !(std::fabs(x[i]) <= 65504.0f * 100);
    if (bad)
      finite = false;
    runtime.kernels.quantize(x, int(count) * groups, group * kBlock, format, codes, scales + first * groups);
    uint8_t* out = values + first * row_bytes(format, columns);
    if (is_8_bit(format))
      std::memcpy(out, codes, count * width);
    else
      for (size_t i = 0; i < count * width / 2; i++)
        out[i] = uint8_t(codes[2 * i] | codes[2 * i + 1] << 4);
  });
  require(finite, "a weight is NaN, infinite or too large for a float16 scale");
}

void round_block(Runtime runtime, const RoundingTask& whole) {
  require(whole.size > 0 && whole.size <= kMostRounded, "1 to 256 inputs are rounded together");
  constexpr int kOutputs = 64; // in a task
  runtime.pool.run(ceil_div(whole.outputs, kOutputs), [&](int task, int) {
    const int first = task * kOutputs;
    runtime.kernels.round_block({whole.weights + first, whole.shifts + first, whole.feedback, whole.costs, whole.stride,
                                 whole.size, std::min(kOutputs, whole.outputs - first), whole.indices + first,
                                 whole.scales + first, whole.misses + first});
  });
}

} // namespace tsllm
