// Compiled once for each instruction set: TSLLM_ISA_HEADER is its header and TSLLM_KERNELS names the table.
#include "kernels/kernels.h"

#include TSLLM_ISA_HEADER

#include "kernels/exp.h"
#include "kernels/hadamard.h"

#include "kernels/adapters.h"
#include "kernels/attention.h"
#include "kernels/indexer.h"
#include "kernels/int_attention.h"
#include "kernels/latent_attention.h"
#include "kernels/quantize.h"
#include "kernels/recurrence.h"
#include "kernels/scans.h"
#include "kernels/selective_scan.h"

#include "kernels/activations.h"
#include "kernels/rows.h"
#include "kernels/tile.h"

#include "kernels/float_tiles.h"
#include "kernels/int16_tiles.h"
#include "kernels/int_tiles.h"
#include "kernels/short_tiles.h"
#include "kernels/slices.h"

#ifdef TSLLM_AMX
#include TSLLM_TILES_HEADER

#include "kernels/amx/shapes.h"

#include "kernels/amx/attention.h"
#include "kernels/amx/bf16.h"
#include "kernels/amx/ints.h"
#endif

#include "kernels/linear.h"

namespace tsllm {
namespace {

void attend(const AttentionTask& task) {
  const int queries = task.tokens * task.group;
  int first = 0;
#ifdef TSLLM_AMX
  first = amx_attend(task);
#endif
  for (; first < queries; first += kQueryRows)
    with_count<kQueryRows>(queries - first, [&](auto rows) {
      constexpr int R = decltype(rows)::value;
      switch (task.kv.format) {
      case TSLLM_F32: return attend_tile<float, R>(task, first);
      case TSLLM_F16: return attend_tile<Half, R>(task, first);
      case TSLLM_INT16: return attend_int_tile<int16_t, R>(task, first);
      case TSLLM_INT8: return attend_int_tile<int8_t, R>(task, first);
      }
    });
}

void write_kv(const KvHead& kv, int block, int slot, const float* key, const float* value, int head_dim) {
  uint8_t* piece = kv.base + block * kv.block_stride;
  switch (kv.format) {
  case TSLLM_F32: return write_float_kv((float*)piece, kv.width, slot, key, value, head_dim);
  case TSLLM_F16: return write_float_kv((Half*)piece, kv.width, slot, key, value, head_dim);
  case TSLLM_INT16: return write_int_kv((int16_t*)piece, kv.width, slot, key, value, head_dim);
  case TSLLM_INT8: return write_int_kv((int8_t*)piece, kv.width, slot, key, value, head_dim);
  }
}

} // namespace

extern const Kernels TSLLM_KERNELS = {
    kName,    kUnsignedWeights, kBf16Dots,   kFloatTileRows, kInt8TileRows, kIntUnit,     kLatentKernels,
    linear,   adapter_down,     adapter_up,  pack_query,     attend,        merge,        write_row,
    read_row, copy_row,         write_gated, normalize,      layer_norm,    rotate,       apply_gate,
    soft_cap, filter,           delta,       selective_scan, write_kv,      quantize,     round_block,
    widen,    rotate_blocks,    largest,     exponentiate,   sum_above,     score_groups,
};

} // namespace tsllm
