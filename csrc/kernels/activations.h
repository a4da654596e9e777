// Rows of activations in the form that the products read: tiled, and for quantized weights rounded to int8.
#pragma once

namespace tsllm {
namespace {

// One group of W inputs, for a tile of rows.
template <int W> struct Int8Tile {
  static constexpr int T = kInt8TileRows;
  int8_t values[T * W];
  float scales[T];
  float sums[T]; // of the inputs as they are rounded, for weights with offsets or a zero point
  union {
    int32_t offsets[T];    // with kUnsignedDots: they cancel the 128 that is added to each weight
    float short_scales[T]; // with kShortDots: the scales over kZeroPoints
  };
  union {
    int32_t half_offsets[T]; // with kUnsignedDots, if not rotated: the first 16 inputs' part of the offsets
    uint8_t is_heavy[4 * T]; // with kShortDots: whether small levels could take a sum past 16 bits; the rest is padding
  };

  // Where a row's input lies. With units of eight bytes, two rows take turns.
  static constexpr int at(int row, int input) {
    return kIntUnit == 8 ? row / 2 * 2 * W + input / 8 * 16 + row % 2 * 8 + input % 8 : row * W + input;
  }
};
static_assert(sizeof(Int8Tile<kBlock>) == kInt8TileRows * (kBlock + kInt8Extra));

template <int W> INLINE Int8Tile<W>* int8_tiles(const Activations& a, int row) {
  return (Int8Tile<W>*)a.data + size_t(unsigned(row) / kInt8TileRows) * (unsigned(a.blocks) / (W / kBlock));
}

// The same in 16 bits, for TSLLM_INT16.
template <int W> struct Int16Tile {
  static constexpr int T = kFloatTileRows;
  int16_t values[T][W];
  float scales[T];
  uint8_t padding[T * (kInt8Extra - sizeof(float))];

  static INLINE Int16Tile* of_row(const Activations& a, int row) {
    return (Int16Tile*)a.data + size_t(unsigned(row) / T) * (unsigned(a.blocks) / (W / kBlock));
  }

  INLINE void write(int row, const float* x, float largest) {
    const Floats inverse = splat(kLargestInt16Input / largest);
    scales[row] = largest * (1.0f / kLargestInt16Input);
    UNROLLED (i, W / kLanes)
      store_narrow(values[row] + i * kLanes, nearest(load(x + i * kLanes) * inverse));
  }

  static void read_row(const Activations& a, int row, float* out) {
    const Int16Tile* tile = of_row(a, row);
    for (int at = 0; at < a.blocks * kBlock; at++)
      out[at] = tile[at / W].values[row % T][at % W] * tile[at / W].scales[row % T];
  }

  static void copy_row(const Activations& a, int to_row, const Activations& b, int from_row) {
    Int16Tile *to = of_row(a, to_row), *from = of_row(b, from_row);
    for (int group = 0; group < a.blocks * kBlock / W; group++) {
      __builtin_memcpy(to[group].values[to_row % T], from[group].values[from_row % T], sizeof values[0]);
      to[group].scales[to_row % T] = from[group].scales[from_row % T];
    }
  }
};

template <class Block> INLINE Block& block_at(const Activations& a, int row, int block) {
  constexpr int T = kFloatTileRows;
  return ((Block*)a.data)[(size_t(unsigned(row) / T) * a.blocks + block) * T + unsigned(row) % T];
}

// Up to kLanes groups are written together, so that a lane can find each one's scale. They are of one row, or else
// they are the same group of rows that follow each other.
using SomeGroups = float[kLanes * 2 * kBlock];
struct Places {
  int first_row, first_group;
  bool by_rows;

  INLINE int row(int index) const { return first_row + (by_rows ? index : 0); }
  INLINE int group(int index) const { return first_group + (by_rows ? 0 : index); }
};

template <int W> INLINE void store_block(Int8Tile<W>& tile, int row, int first, const Ints (&q)[kBlockVectors]) {
  if constexpr (kIntUnit == 8) {
    int8_t bytes[kBlock];
    store(bytes, q);
    UNROLLED (i, kBlock / 8)
      write(tile.values + tile.at(row, first + 8 * i), read<uint64_t>(bytes + 8 * i));
  } else {
    store(tile.values + tile.at(row, first), q);
  }
}

// dot_shorts() adds inputs 0, 1, 4, 5 and so on in one lane, and the others in the next. Once these words are summed,
// each half has one such lane's sum.
INLINE Words by_short_lane(Ints x) {
  Words shifts;
  UNROLLED (i, kLanes)
    shifts[i] = i & 2 ? 16 : 0;
  return (Words)x << shifts;
}

// Rotates the groups in place, and gives each one's largest magnitude. Magnitudes compare as their bits do.
template <int W, bool kRotates> INLINE Floats prepare_groups(float* x, int count) {
  Ints tops[kLanes];
  UNROLLED (g, kLanes)
    tops[g] = (Ints)splat(1e-30f);
  NO_UNROLL
  for (int g = 0; g < count; g++) {
    Ints top = tops[g];
    UNROLLED (block, W / kBlock) {
      float* at = x + g * W + block * kBlock;
      Floats v[kBlockVectors];
      UNROLLED (i, kBlockVectors)
        v[i] = load(at + i * kLanes);
      if (kRotates)
        rotate_block(v);
      UNROLLED (i, kBlockVectors) {
        top = max(top, (Ints)abs(v[i]));
        if (kRotates)
          store(at + i * kLanes, v[i]);
      }
    }
    tops[g] = top;
  }
  return (Floats)fold_each(tops, [](Ints p, Ints q) { return max(p, q); });
}

template <int W, bool kRotates> void write_int8_groups(const Activations a, float* x, int count, const Places places) {
  constexpr bool kForShorts = kShortDots && !kRotates, kNeedsSums = kUnsignedDots || !kRotates;
  constexpr bool kSumsHalf = kUnsignedDots && !kRotates; // in the upper 16 bits of the total
  const auto add = [](Words p, Words q) { return p + q; };
  const Floats largest = prepare_groups<W, kRotates>(x, count);
  const Floats inverses = 127.0f / largest, scales = largest * (1.0f / 127);
  Int8Tile<W>* tiles[kLanes];
  Words totals[kLanes], positives[kLanes];
  UNROLLED (g, kLanes)
    totals[g] = positives[g] = Words{};
  NO_UNROLL
  for (int g = 0; g < count; g++) {
    const int row = places.row(g) % unsigned(kInt8TileRows);
    tiles[g] = int8_tiles<W>(a, places.row(g)) + places.group(g);
    tiles[g]->scales[row] = scales[g];
    Ints total = {}, positive = {};
    UNROLLED (block, W / kBlock) {
      Ints q[kBlockVectors];
      UNROLLED (i, kBlockVectors) {
        q[i] = nearest(load(x + g * W + block * kBlock + i * kLanes) * inverses[g]);
        total = (Ints)add((Words)total, (Words)q[i]);
        if (kSumsHalf && 2 * (i + 1) == kBlockVectors)
          total = (Ints)add((Words)total, (Words)total << 16);
        positive += max(q[i], Ints{});
      }
      store_block(*tiles[g], row, block * kBlock, q);
    }
    totals[g] = kForShorts ? by_short_lane(positive - total) : (Words)total;
    positives[g] = by_short_lane(positive);
  }
  if constexpr (kNeedsSums) {
    Words total = fold_each(totals, add);
    Ints is_heavy = {};
    if constexpr (kForShorts) {
      const Words negative = total, positive = fold_each(positives, add);
      total = (positive & 0xffff) + (positive >> 16) - (negative & 0xffff) - (negative >> 16);
      is_heavy = (Ints)(max((Shorts)positive, (Shorts)negative) > int16_t(INT16_MAX / kLargestSmallLevel)) != 0;
    }
    Words half = {};
    if constexpr (kSumsHalf) {
      const Words whole = (Words)((Ints)(total << 16) >> 16);
      half = (Words)((Ints)(total - whole) >> 16), total = whole;
    }
    const Floats sums = scales * to_floats((Ints)total), short_scales = scales * (1.0f / kZeroPoints);
    NO_UNROLL
    for (int g = 0; g < count; g++) {
      const int row = places.row(g) % unsigned(kInt8TileRows);
      tiles[g]->sums[row] = sums[g];
      if (kForShorts)
        tiles[g]->short_scales[row] = short_scales[g], tiles[g]->is_heavy[row] = uint8_t(is_heavy[g]);
      else
        tiles[g]->offsets[row] = int32_t(0 - 128 * total[g]);
      if (kSumsHalf)
        tiles[g]->half_offsets[row] = int32_t(0 - 128 * half[g]);
    }
  }
}

template <int W> void write_int16_groups(const Activations a, float* x, int count, const Places places) {
  const Floats largest = prepare_groups<W, false>(x, count);
  for (int g = 0; g < count; g++)
    Int16Tile<W>::of_row(a, places.row(g))[places.group(g)].write(places.row(g) % unsigned(kFloatTileRows), x + g * W,
                                                                  largest[g]);
}

// `x` is overwritten.
void write_groups(const Activations a, float* x, int count, const Places places) {
  if (a.kind == kInt16s)
    return input_group(a) == 2 ? write_int16_groups<2 * kBlock>(a, x, count, places)
                               : write_int16_groups<kBlock>(a, x, count, places);
  if (a.kind == kInt8s)
    return write_int8_groups<kBlock, false>(a, x, count, places);
  if (a.kind == kRotatedInt8s)
    return input_group(a) == 2 ? write_int8_groups<2 * kBlock, true>(a, x, count, places)
                               : write_int8_groups<kBlock, true>(a, x, count, places);
  for (int g = 0; g < count; g++, x += kBlock)
    UNROLLED (i, kBlockVectors)
      if (const Words bits = read<Words>(x + i * kLanes); kBf16Dots && a.kind == kBf16s)
        store_narrow(block_at<Bf16Block>(a, places.row(g), places.group(g)).values + i * kLanes,
                     (Ints)((bits + 0x7fff + (bits >> 16 & 1)) >> 16));
      else
        write(block_at<FloatBlock>(a, places.row(g), places.group(g)).values + i * kLanes, bits);
}

template <int W> INLINE void read_int8_row(const Activations& a, int row, float* out) {
  const Int8Tile<W>* tile = int8_tiles<W>(a, row);
  row %= kInt8TileRows;
  for (const float* end = out + a.blocks * kBlock; out < end; out += W, tile++)
    UNROLLED (i, W / kLanes)
      store(out + i * kLanes, load(tile->values + tile->at(row, i * kLanes)) * tile->scales[row]);
}

void read_row(const Activations& tiled, int row, float* out) {
  const Activations a = tiled;
  if (a.kind == kInt16s)
    return (input_group(a) == 2 ? Int16Tile<2 * kBlock>::read_row : Int16Tile<kBlock>::read_row)(a, row, out);
  if (is_int8(a.kind))
    input_group(a) == 2 ? read_int8_row<2 * kBlock>(a, row, out) : read_int8_row<kBlock>(a, row, out);
  else
    for (int block = 0; block < a.blocks; block++)
      UNROLLED (i, kBlockVectors)
        store(out + block * kBlock + i * kLanes,
              a.kind == kBf16s ? load((const Bf16*)block_at<Bf16Block>(a, row, block).values + i * kLanes)
                               : load(block_at<FloatBlock>(a, row, block).values + i * kLanes));
  if (a.kind == kRotatedInt8s)
    rotate_blocks(out, a.blocks, true);
}

template <int W> INLINE void copy_int8_row(const Activations& a, int to_row, const Activations& b, int from_row) {
  constexpr int kRun = kIntUnit == 8 ? 8 : W;
  Int8Tile<W>* to = int8_tiles<W>(a, to_row);
  const Int8Tile<W>*from = int8_tiles<W>(b, from_row), *end = from + a.blocks / (W / kBlock);
  const int i = to_row % kInt8TileRows, j = from_row % kInt8TileRows;
  for (; from < end; from++, to++) {
    UNROLLED (run, W / kRun)
      __builtin_memcpy(to->values + to->at(i, run * kRun), from->values + from->at(j, run * kRun), kRun);
    to->scales[i] = from->scales[j], to->sums[i] = from->sums[j];
    write(to->offsets + i, read<int32_t>(from->offsets + j));
    if (kShortDots)
      to->is_heavy[i] = from->is_heavy[j];
    else if (W == kBlock)
      to->half_offsets[i] = from->half_offsets[j];
  }
}

void copy_row(const Activations& to, int to_row, const Activations& from, int from_row) {
  if (to.kind == kInt16s)
    return (input_group(to) == 2 ? Int16Tile<2 * kBlock>::copy_row : Int16Tile<kBlock>::copy_row)(to, to_row, from,
                                                                                                  from_row);
  if (is_int8(to.kind))
    return input_group(to) == 2 ? copy_int8_row<2 * kBlock>(to, to_row, from, from_row)
                                : copy_int8_row<kBlock>(to, to_row, from, from_row);
  for (int block = 0; block < to.blocks; block++)
    if (to.kind == kBf16s)
      block_at<Bf16Block>(to, to_row, block) = block_at<Bf16Block>(from, from_row, block);
    else
      block_at<FloatBlock>(to, to_row, block) = block_at<FloatBlock>(from, from_row, block);
}

} // namespace
} // namespace tsllm
