// What each instruction set provides. kernels/kernels.cpp is compiled once for each.
#pragma once

#include "kernels/latent_tasks.h"
#include "weights/layout.h"

namespace tsllm {

// Where a row of a product goes, and what multiplies it first.
struct Target {
  int row;
  float scale;
};

constexpr int kMostTaskRows = 320;

// Some rows of activations times one panel.
struct LinearTask {
  const Matrix* matrix;
  int panel;
  Activations input;
  int first_row; // at the start of a tile
  int rows;
  float* out; // of first_row and the panel's first output
  size_t out_stride;
  bool accumulate;
  float scale = 1;
  const Target* targets = nullptr; // one for each row, in place of `scale`; `out` is then of row 0
  const uint8_t* next = nullptr;   // the panel to prefetch, if not the one that follows in memory
};

constexpr int kAdapterRows = 4;

// Rows of a step that meet one adapter's weights together.
struct AdapterTile {
  int adapter, count;
  int rows[kAdapterRows];
};

// One of an adapter's two products, for up to kAdapterRows rows.
struct AdapterTask {
  const tsllm_adapter* adapter;
  int rows;
  const float* in[kAdapterRows];
  float* out[kAdapterRows];
  float scales[kAdapterRows]; // of the second product
  const void* next;           // weights that the first product prefetches, once it has asked for all its own
};

// Queries that share a KV head, over one segment. Query i is head i % group of token i / group.
struct AttentionTask {
  KvHead kv;
  const int32_t* table;
  const float* queries; // scaled already, and for a cache of integers packed
  size_t token_stride;
  int head_dim, group, tokens;
  int position; // of the first token
  int window;
  float softcap; // 0 for none
  int segment;
  float* partials;     // out: [tokens * group] rows
  const int* horizons; // the last position that each token sees, or null for its own
  // Optional, and added to the scores: that of the first head for a key at the query's own position. Those of the
  // other keys lie on each side of it, with room to read whole vectors.
  const float* bias = nullptr;
  size_t bias_stride = 0; // from one head to the next
};

// One token's update of a slice of a head's state: [key_dim][kPanel] floats. `key_dim` is a multiple of 16.
struct DeltaTask {
  const float* from;
  float* to; // may be `from`
  const float *query, *key, *value;
  int key_dim;
  float decay, strength;
  float* out;
  const void* ahead; // a slice to prefetch, or null
};

// Some tokens' updates of a slice of a Mamba-2 state: [state_dim][kPanel] floats, for `channels` channels of one group.
// The other arrays begin at the first token and the slice's first channel or head, and a stride leads to the next
// token.
struct ScanTask {
  const float* from;
  float* to; // may be `from`
  int state_dim, tokens, channels;
  int head_dim, in_first_head; // the latter counts the first head's channels from the slice's first on
  const float *x, *b, *c;
  size_t x_stride;
  const float *steps, *decays; // for each head
  size_t head_stride;
  const float* skip; // for each channel
  float* gate;       // the result replaces it
  size_t gate_stride;
};

constexpr int kMostRounded = 8 * kBlock; // weights that the quantizers give one scale

// One group of inputs of some outputs, on its way to four bits. See tsllm_round_block, whose arrays these are parts of.
struct RoundingTask {
  const float *weights, *shifts, *feedback, *costs;
  size_t stride; // from one input to the next
  int size, outputs;
  uint8_t* indices;
  Half* scales;
  float* misses;
};

constexpr int kIndexHeads = 4; // an indexer's heads are padded to a multiple of this

enum class Gating { kPlain, kSigmoid, kSilu };

struct Kernels {
  const char* name;
  bool unsigned_weights; // int8 weights are stored plus 128
  bool bf16_dots;        // whether `linear` takes TSLLM_BF16_DOT
  int float_tile_rows, int8_tile_rows;
  int int_unit_bytes; // of quantized weights
  LatentKernels latent;

  void (*linear)(const LinearTask&);
  // out = scales * (down * in), where `in` has `blocks` blocks.
  void (*adapter_down)(const AdapterTask&, int blocks);
  // out += scale * up * in, for the kPanel outputs of one panel.
  void (*adapter_up)(const AdapterTask&, int panel);
  // Rewrites a query in place, as the integers that meet a cache of this format.
  void (*pack_query)(float* query, int head_dim, int kv_format);
  void (*attend)(const AttentionTask&);
  void (*merge)(float* total, const float* partial, int width);

  // `x` has room for whole blocks. `norm`, if given, is an RMS norm's weight, padded likewise.
  void (*write_row)(const Activations&, int row, const float* x, const float* norm, int size, float eps);
  // A row of activations as floats.
  void (*read_row)(const Activations&, int row, float* out);
  void (*copy_row)(const Activations& to, int to_row, const Activations& from, int from_row);
  // `gate` and `up` have input_group() blocks of floats in each row. `up` may be null.
  void (*write_gated)(const Activations&, int first_row, int rows, int block, const float* gate, const float* up,
                      const tsllm_activation&);
  // out = scale * norm(x), or scale * x if `norm` is null. `out` may be `x`.
  void (*normalize)(float* out, const float* x, const float* norm, int size, float eps, float scale, bool accumulate);
  void (*layer_norm)(float* x, const float* weight, const float* bias, int size, float eps);
  // `cos_sin` is [2][pairs].
  void (*rotate)(float* head, int pairs, int distance, const float* cos_sin);
  // x *= f(gate)
  void (*apply_gate)(float* x, const float* gate, int size, Gating f);
  // x = cap * tanh(x / cap), on whole blocks.
  void (*soft_cap)(float* x, int size, float cap);
  // `taps` is [width][size], `inputs` has a row for each tap, and `size` is whole blocks.
  void (*filter)(float* out, const float* const* inputs, const float* taps, const float* bias, int width, int size,
                 bool silu);
  void (*delta)(const DeltaTask&);
  void (*selective_scan)(const ScanTask&);
  void (*write_kv)(const KvHead&, int block, int slot, const float* key, const float* value, int head_dim);

  // `x` is [groups][size]. Gives each weight's int8 value or int4 index, and each group's scale.
  void (*quantize)(const float* x, int groups, int size, int format, int8_t* codes, Half* scales);
  void (*round_block)(const RoundingTask&);
  void (*widen)(const void* source, int format, int n, float* out);
  // The rotation of TSLLM_INT8_ROTATED, or its inverse, in place.
  void (*rotate_blocks)(float* x, int blocks, bool back);

  float (*largest)(const float* x, int n);
  void (*exponentiate)(const float* x, int n, float shift, float scale, float* out);
  float (*sum_above)(const float* x, int n, float floor);

  // For each key, the sum over the heads of relu(query . key). `width` is a multiple of 16, and `keys` and `scores`
  // have room for `count` rounded up to 4.
  void (*score_groups)(const float* queries, int heads, int width, const float* const* keys, int count, float* scores);
};

// The variants that this processor runs, fastest first and the portable one last; null past that.
const Kernels* supported_kernels(int index);
const Kernels& portable_kernels();

// How many bytes of weights so many threads should read through the third-level cache. Any further ones stream.
size_t cached_weight_bytes(int threads);

} // namespace tsllm
