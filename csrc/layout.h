// How weights, activations and the KV cache lie in memory. Plain data only: every instruction set's
// kernels include this file, and code shared between them could leak one's instructions into another.
#pragma once

#include <cstddef>
#include <cstdint>

#include "tsllm.h"

namespace tsllm {

struct Half {
  uint16_t bits;
};

constexpr int kLine = 64;  // bytes in a cache line
constexpr int kBlock = 32; // inputs that share a scale; every input width is padded to this
constexpr int kStrip = 32; // outputs that are stored together

static constexpr int ceil_div(int n, int d) { return (n + d - 1) / d; }
static constexpr int round_up(int n, int d) { return ceil_div(n, d) * d; }
static constexpr bool is_quantized(int format) { return format == TSLLM_INT8 || format == TSLLM_INT4; }

// Bytes that one output's weights take for one block of inputs, without the scale.
static constexpr int value_bytes(int format) {
  return format == TSLLM_F32 ? 128 : format == TSLLM_INT8 ? 32 : format == TSLLM_INT4 ? 16 : 64;
}
static constexpr int scale_bytes(int format) { return is_quantized(format) ? sizeof(Half) : 0; }
static constexpr int cell_bytes(int format) { return kStrip * (scale_bytes(format) + value_bytes(format)); }

// Consecutive bytes of one output that stay together: what one vector lane loads.
static constexpr int unit_bytes(int format) { return format == TSLLM_F16 ? 2 : 4; }

// What an int4 index stands for: closer together near zero, where most weights are. A block's
// weight of largest magnitude lands near -127, so scales have a sign. Part of the archive format.
alignas(16) constexpr int8_t kInt4Levels[16] = {-127, -101, -80, -63, -48, -35, -23, -11,
                                                0,    12,   24,  37,  51,  67,  86,  110};

// A matrix is [strip][block] cells. A cell is kStrip scales, if quantized, then [unit][kStrip] units.
// A vector lane is thus one output, nothing is summed across lanes, and a strip is read front to back.
// An int4 unit has inputs 0 to 3 in its low nibbles and 4 to 7 in its high ones.
struct Matrix {
  uint8_t* cells;
  const float* bias; // [strips * kStrip], or null
  int format, strips, blocks;
};

// Activations are [tile][block][row in tile] of one of these, where a tile is the rows that a
// kernel keeps in registers.
struct FloatBlock {
  float values[kBlock];
};
struct Int8Block {
  int8_t values[kBlock];
  float scale;
  int32_t offset; // cancels the 128 that an unsigned dot product needs added to each weight
};

struct Activations {
  void* data;
  int blocks;
  bool quantized;
};

constexpr int kKvBlock = TSLLM_KV_BLOCK;

// Attention is summed over segments at fixed positions, which are then merged in order. So the
// result is the same however the work is cut into steps and tasks.
constexpr int kSegment = 256;

// One head of one layer. Each block holds keys as [width][kKvBlock], then values as [kKvBlock][width].
struct KvHead {
  uint8_t* base;
  size_t block_stride;
  int width; // head_dim, padded to 16
  bool half;
};

// A row of attention in progress is `width` weighted values, then these, padded to a line.
constexpr int kPartialMax = 0, kPartialSum = 1, kPartialExtra = 16;

} // namespace tsllm
