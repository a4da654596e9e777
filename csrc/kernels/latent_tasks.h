// The kernels of latent attention, and how its cache lies in memory. Plain data only, like weights/layout.h.
#pragma once

#include "weights/layout.h"

namespace tsllm {

constexpr int kLatentQueries = 48; // that one task takes, so each cached token that is fetched serves so many
constexpr int kMostLatent = 2048;  // rank + rope

// One layer of a cache. A token has one row, which is every head's key: `rank` numbers that are its value too, and then
// `rope` that have been rotated. Both sizes are padded with zeros to whole blocks.
//
// A block of floats is [kKvBlock][rank + rope]. One of integers is [kKvBlock / 2][rank + rope][2], and then come the
// kKvBlock scales of each part. That is the room of an ordinary KV head of half the size.
struct LatentLayer {
  uint8_t* base;
  size_t block_stride;
  int format, rank, rope;
};

// Queries of one sequence, in the order of their positions.
struct LatentQueries {
  int count;
  float* rows[kLatentQueries]; // each like a token's row
  float scales[kLatentQueries];
  int positions[kLatentQueries];
};

static constexpr size_t packed_latent_floats(int width) { return size_t(kLatentQueries) * (width + 2); }

// Some queries over one segment.
struct LatentTask {
  LatentLayer layer;
  const int32_t* table;
  const LatentQueries* queries;
  const float* packed;
  int segment;
  float* partials; // out: a row of rank + kPartialExtra for each query
};

struct LatentKernels {
  // `row` is overwritten.
  void (*write)(const LatentLayer&, int block, int slot, float* row);
  // Writes up to packed_latent_floats() in the form that `attend` takes. The queries' rows are overwritten.
  void (*pack)(const LatentLayer&, const LatentQueries&, float* packed);
  void (*attend)(const LatentTask&);
  // From the merged partial sums of a query to its `rank` attended values.
  void (*finish)(const LatentLayer&, const float* total, float* out);
};

} // namespace tsllm
