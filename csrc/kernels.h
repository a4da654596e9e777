// What each instruction set provides. kernels/kernels.cpp is compiled once for each.
#pragma once

#include "layout.h"

namespace tsllm {

// Some rows of activations times one strip.
struct LinearTask {
  const Matrix* matrix;
  int strip;
  Activations input;
  int first_row; // at the start of a tile
  int rows;
  float* out; // of first_row and the strip's first output
  size_t out_stride;
  bool accumulate;
};

// Queries that share a KV head, over one segment. Query i is head i % group of token i / group.
struct AttentionTask {
  KvHead kv;
  const int32_t* table;
  const float* queries; // scaled already
  size_t token_stride;
  int head_dim, group, tokens;
  int position; // of the first token
  int window;
  float softcap; // 0 for none
  int segment;
  float* partials; // out: [tokens * group] rows
};

struct Kernels {
  const char* name;
  bool unsigned_weights; // int8 weights are stored plus 128
  int float_tile_rows, int8_tile_rows;

  void (*linear)(const LinearTask&);
  void (*attend)(const AttentionTask&);
  void (*merge)(float* total, const float* partial, int width);

  // `x` is padded with zeros to whole blocks. `norm`, if given, is an RMS norm's weight, padded likewise.
  void (*write_row)(const Activations&, int row, const float* x, const float* norm, int size, float eps);
  // `gate_up` is [rows][2][kBlock].
  void (*write_swiglu)(const Activations&, int first_row, int rows, int block, const float* gate_up);
  void (*rotate)(float* head, int head_dim, const float* norm, float eps, const float* cos_sin, float scale);
  void (*write_kv)(const KvHead&, int block, int slot, const float* key, const float* value, int head_dim);

  // `x` is [blocks][kBlock]. Gives each weight's int8 value or int4 index, and each block's scale.
  void (*quantize)(const float* x, int blocks, int format, int8_t* codes, Half* scales);
  void (*widen)(const void* source, int format, int n, float* out);

  float (*largest)(const float* x, int n);
  void (*exponentiate)(const float* x, int n, float shift, float scale, float* out);
  float (*sum_above)(const float* x, int n, float floor);
};

// The variants that this processor runs, fastest first and the portable one last; null past that.
const Kernels* supported_kernels(int index);
const Kernels& portable_kernels();

} // namespace tsllm
