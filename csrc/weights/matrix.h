// Between a checkpoint's rows and the panels that the kernels read.
#pragma once

#include "runtime/runtime.h"

namespace tsllm {

inline size_t matrix_bytes(const Matrix& m) { return m.panels * m.panel_bytes; }

// Sets the zero point of a matrix whose levels are small. Only four bits have a table of `levels`.
void note_small_levels(Matrix&, const int8_t* levels);

// Stores one output's weights. `scales` is read only for a quantized matrix.
void write_output(const Kernels&, const Matrix&, int output, int columns, const uint8_t* values, const Half* scales);

// Some columns of one output's weights, as floats.
void read_output(const Kernels&, const Matrix&, int output, int first_column, int columns, float* out);

// See tsllm_quantize.
void quantize_rows(Runtime, const void* source, int source_format, int rows, int columns, int format, int group,
                   uint8_t* values, Half* scales);

// See tsllm_round_block.
void round_block(Runtime, const RoundingTask& whole);

// Bytes in one row as a checkpoint has it, without scales.
inline size_t row_bytes(int format, int columns) {
  if (format == TSLLM_INT16)
    return columns * sizeof(float);
  return size_t(is_quantized(format) ? round_up(columns, kBlock) : columns) * value_bytes(format) / kBlock;
}

} // namespace tsllm
