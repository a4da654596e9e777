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
constexpr int kPanel = 32; // outputs that are stored together

static constexpr int ceil_div(int n, int d) { return (n + d - 1) / d; }
static constexpr int round_up(int n, int d) { return ceil_div(n, d) * d; }
static constexpr bool is_4_bit(int format) { return format == TSLLM_INT4 || format == TSLLM_INT4_OFFSET; }
static constexpr bool is_8_bit(int format) { return format == TSLLM_INT8 || format == TSLLM_INT8_ROTATED; }
// Of each weight; 0 for a format that is not quantized.
static constexpr int bits_of(int format) {
  if (format == TSLLM_INT5 || format == TSLLM_INT5_OFFSET)
    return 5;
  return is_8_bit(format) ? 8 : is_4_bit(format) ? 4 : format == TSLLM_INT6 ? 6 : 0;
}
static constexpr bool is_quantized(int format) { return bits_of(format); }
static constexpr bool has_offsets(int format) { return format == TSLLM_INT4_OFFSET || format == TSLLM_INT5_OFFSET; }
// Five and six bits have no table of levels: a code stands for itself plus this.
static constexpr int lowest_level(int format) { return format == TSLLM_INT5 ? -16 : format == TSLLM_INT6 ? -32 : 0; }

// Bytes that one output's weights take for one block of inputs, without the scale.
static constexpr int value_bytes(int format) {
  return is_quantized(format) ? bits_of(format) * kBlock / 8 : format == TSLLM_F32 ? 128 : 64;
}
// A group's scale, and its offset or its second half's scale if it has one.
static constexpr int scale_count(int format) {
  return has_offsets(format) || format == TSLLM_INT6 ? 2 : is_quantized(format);
}
static constexpr size_t cell_bytes(int format, int group) {
  return kPanel * (scale_count(format) * sizeof(Half) + size_t(group) * value_bytes(format));
}

// A panel of TSLLM_INT16 ends in a float scale for each output. Two blocks' products then fit 32 bits.
static constexpr size_t trailer_bytes(int format) { return format == TSLLM_INT16 ? kPanel * sizeof(float) : 0; }
constexpr int kLargestInt16Weight = 8191, kLargestInt16Input = 4095;

// Consecutive bytes of one output that stay together: what one vector lane loads. Arm's i8mm takes twice as many.
static constexpr int unit_bytes(int format) { return format == TSLLM_F16 ? 2 : 4; }

// The levels that tsllm rounds int4 weights to: closer together near zero, where most weights are. A block's weight of
// largest magnitude lands near the first, so scales have a sign. They are small, so that AVX2 can add a block's
// products in 16 bits.
alignas(16) constexpr int8_t kInt4Levels[16] = {-22, -17, -13, -10, -8, -6, -4, -2, 0, 2, 4, 6, 8, 11, 14, 18};

// Levels are small if a zero point that divides this makes them all positive, and none larger than kLargestSmallLevel.
// kernels/short_tiles.h says why.
constexpr int kZeroPoints = 16 * 15 * 11, kLargestSmallLevel = 40;

// A block is rotated by negating the values whose bits are set here, and then by a Walsh-Hadamard transform. Without
// the signs, a block of equal values would become one large value. Part of the archive format.
constexpr uint32_t kRotationSigns = 0xa3f2c9bf;

// A matrix is [panel][group] cells, and a group is one block unless its scale spans several. A cell is kPanel
// scales and kPanel offsets, if it has them, then [unit][kPanel] units.
// A vector lane is thus one output, nothing is summed across lanes, and a panel is read front to back.
// An int4 unit of four bytes has inputs 0 to 3 in its low nibbles and 4 to 7 in its high ones. A block of five or
// six bits has such units, and then [word][kPanel] words of higher bits.
struct Matrix {
  uint8_t* cells;
  const float* bias; // [panels * kPanel], or null
  const int8_t* levels;
  size_t panel_bytes;
  int format, panels, blocks, group;
  int zero_point = 0, largest = 0; // if the levels are small, and the largest of them plus that; otherwise 0
  bool streams = false;            // whether its weights are read past the third-level cache: see cached_weight_bytes()
};

// Activations are [tile][block][row in tile] of one of these, where a tile is the rows that a
// kernel keeps in registers. Those in int8 are [tile][group] of an Int8Tile: see kernels/activations.h.
struct FloatBlock {
  float values[kBlock];
};
struct Bf16Block {
  uint16_t values[kBlock];
};
constexpr int kInt8Extra = 16; // bytes for a row's scale and sums, in each group

enum InputKind { kFloats, kBf16s, kInt8s, kRotatedInt8s, kInt16s, kInputKinds };

static constexpr bool is_int8(InputKind kind) { return kind == kInt8s || kind == kRotatedInt8s; }
static constexpr InputKind input_kind(int format) {
  if (format == TSLLM_INT8_ROTATED)
    return kRotatedInt8s;
  if (format == TSLLM_INT16)
    return kInt16s;
  return is_quantized(format) ? kInt8s : format == TSLLM_BF16_DOT ? kBf16s : kFloats;
}
static constexpr size_t block_bytes(InputKind kind) {
  if (kind == kInt16s)
    return kBlock * sizeof(int16_t) + kInt8Extra;
  return is_int8(kind) ? kBlock + kInt8Extra : kind == kBf16s ? sizeof(Bf16Block) : sizeof(FloatBlock);
}

struct Activations {
  void* data;
  int blocks;
  InputKind kind;
};

// How many neighbouring blocks share a scale. Rotated values are even enough for two, in weights and inputs alike, so
// that a product adds up 64 of them as integers.
static constexpr int rotated_group(int blocks) { return blocks % 2 ? 1 : 2; }
static constexpr int input_group(const Activations& a) {
  return a.kind == kRotatedInt8s || a.kind == kInt16s ? rotated_group(a.blocks) : 1;
}

static constexpr size_t tiled_row_bytes(const Activations& a) {
  return a.blocks * (block_bytes(a.kind) - (input_group(a) - 1) * kInt8Extra / 2);
}

constexpr int kKvBlock = TSLLM_KV_BLOCK;

// Attention is summed over segments at fixed positions, which are then merged in order. So the
// result is the same however the work is cut into steps and tasks.
constexpr int kSegment = 256;

// One head of one layer. In floats, each block holds keys as [width][kKvBlock], then values as [kKvBlock][width].
// Integers are multiplied in pairs: keys are [width / 2][kKvBlock][2], values [kKvBlock / 2][width][2], and
// then come the kKvBlock scales of each.
struct KvHead {
  uint8_t* base;
  size_t block_stride;
  int width; // head_dim, padded to 16
  int format;
};

constexpr int kMostIntegerHead = 1024;

static constexpr bool is_integer_kv(int format) { return format == TSLLM_INT16 || format == TSLLM_INT8; }
static constexpr size_t kv_piece_bytes(int format, int width) {
  const size_t item = format == TSLLM_F32 ? 4 : format == TSLLM_INT8 ? 1 : 2;
  return 2 * kKvBlock * (width * item + is_integer_kv(format) * sizeof(float));
}

// A row of attention in progress is `width` weighted values, then these, padded to a line.
constexpr int kPartialMax = 0, kPartialSum = 1, kPartialExtra = 16;

} // namespace tsllm
