// The C ABI of the native core. It links to neither Python nor torch; tsllm/native/abi.py mirrors it.
//
// A call that fails returns NULL or a non-zero status and leaves the reason in tsllm_last_error().
// A runtime, with all that is made from it, takes one call at a time. tsllm_limit_threads is the one exception.
#pragma once

#include <stdint.h>

#include "blocks.h"

#ifdef __cplusplus
extern "C" {
#endif

#define TSLLM_API __attribute__((visibility("default")))

enum { TSLLM_ABI_VERSION = 8, TSLLM_KV_BLOCK = 16 };

enum tsllm_format {
  TSLLM_F32,
  TSLLM_F16,
  TSLLM_BF16,
  TSLLM_INT8,         // scale * value
  TSLLM_INT4,         // scale * levels[index]
  TSLLM_INT4_OFFSET,  // scale * levels[index] + offset
  TSLLM_BF16_DOT,     // bfloat16 weights whose inputs may be rounded to bfloat16 too, where that is faster
  TSLLM_INT8_ROTATED, // as TSLLM_INT8 without -128, of weights whose blocks are rotated; so are their inputs before
                      // they are rounded
  TSLLM_INT16,        // for a KV cache; or weights that are given as float32, and rounded as their inputs are
  // A block of these has its codes' low four bits as TSLLM_INT4 has its indices, and then the higher bits in words of
  // four bytes. Byte j of a word has those of inputs j, j + 4 and so on, lowest first.
  TSLLM_INT5,        // scale * (code - 16)
  TSLLM_INT5_OFFSET, // scale * code + offset
  TSLLM_INT6         // scale * (code - 32), with a scale for each half of a block
};

// `count` matrices of [outputs][inputs], whose rows are numbered through.
typedef struct {
  int32_t format, count, outputs, inputs;
  int32_t group;        // blocks of 32 inputs that share a scale: 1, or if quantized any divisor of a row's blocks; if
                        // rotated, 2 where that divides them
  const int8_t* levels; // [16], or NULL for tsllm's own
} tsllm_packed_config;

// Rotates dimension i of a head together with dimension i + distance, for each i that has a frequency.
typedef struct {
  tsllm_vector frequencies;
  int32_t distance;
  float scale;       // multiplies cos and sin
  tsllm_vector axes; // optional: which of a token's three positions turns each frequency
} tsllm_rope;

// A low-rank change to one matrix: it adds up * (scales * (down * x)). The weights are not copied.
typedef struct {
  const void* down;    // [rank][inputs rounded up to 32]
  const void* up;      // [outputs / 32, rounded up][rank][32]
  const float* scales; // [rank]
  int32_t format;      // TSLLM_F32, TSLLM_F16, TSLLM_BF16 or TSLLM_INT8
  int32_t rank;
} tsllm_adapter;

typedef struct {
  const tsllm_rope* ropes;
  int32_t num_ropes;
  int32_t hidden, vocab;
  int32_t max_rows;     // tokens in one step
  int32_t state_slots;  // how many states each recurrent block has room for
  int32_t outputs;      // of the head
  int32_t refines_ends; // a span's first and last rows meet quantized weights with twice the bits
} tsllm_model_config;

// Keys and values of some layers that have one shape and share their block ids.
typedef struct {
  int32_t layers, heads, kv_heads, head_dim;
  int32_t format; // TSLLM_F32 or TSLLM_F16; or TSLLM_INT16 or TSLLM_INT8, with a scale for each key and value
  int32_t blocks;
} tsllm_cache_config;

// The blocks of a cache, or the slots of a recurrent block, end to end. Any thread may copy one that no step is
// writing, and fill one that no step is using. The bytes mean something only to this build of the library.
typedef struct {
  void* data;
  int64_t item_bytes, items;
} tsllm_region;

// A slot that receives the recurrent state once this many of a span's tokens are in it.
typedef struct {
  int32_t tokens, slot;
} tsllm_store;

// The consecutive tokens that one sequence adds in a step.
typedef struct {
  int32_t position; // of the first one
  int32_t tokens;
  int32_t logits;     // how many of the last tokens need logits
  int32_t table;      // where the sequence's block tables start in `tables`: one for each group, end to end
  int32_t table_size; // of each; entries behind a window are not read
  int32_t state;      // the slot that holds the state before the first token, or -1 for an empty state
  int32_t stores;     // how many of the step's stores are this span's, in order of their tokens
  int32_t adapter;    // from 1; 0 for none
} tsllm_span;

// How a token departs from one of plain text, as those of an image or of an encoder do.
typedef struct {
  const float* embedding; // [embedding_parts][hidden] in place of the table's row, or NULL
  int32_t axes[3];        // its positions, for a rope that has axes
  int32_t horizon;        // the last position that it sees where attention looks ahead; it never falls within a span
  int32_t segment;        // 1 in the second text of a pair
} tsllm_detail;

typedef struct {
  const tsllm_span* spans;
  const int32_t* tokens; // the spans' tokens, end to end
  const int32_t* tables;
  const tsllm_store* stores;
  float* logits; // out: [logit rows][outputs rounded up to 32]
  int32_t num_spans, num_tokens, num_table_entries, num_stores, max_logit_rows;
  int32_t embedding_parts;
  const tsllm_detail* details; // one for each token, or NULL if all are plain
} tsllm_step;

// One token to choose. The result depends on these fields alone.
typedef struct {
  const float* logits;
  const int32_t* history; // the prompt, then the output so far
  uint64_t seed;
  int32_t prompt_length, history_length;
  int32_t top_k; // 0 for all
  float temperature, top_p, min_p;
  float repetition_penalty, presence_penalty, frequency_penalty;
  int32_t token; // out: -1 if no logit is finite
} tsllm_sample_row;

// A vector of head_dim floats for each token and head. Strides count floats.
typedef struct {
  const float* data;
  int64_t token_stride, head_stride;
} tsllm_heads;

// One layer's attention in a step.
typedef struct {
  tsllm_heads queries, keys, values; // without keys, the layer reads what an earlier call cached
  const float* sinks;                // [heads], or NULL
  float* out;                        // [tokens][heads][head_dim]
  int32_t layer, window;
  float scale, softcap; // of the scores; a cap of 0 is none
} tsllm_attend_call;

typedef struct tsllm_runtime tsllm_runtime;
typedef struct tsllm_model tsllm_model;

TSLLM_API int32_t tsllm_abi_version(void);
TSLLM_API const char* tsllm_last_error(void);

// The instruction sets that this processor runs, fastest first; NULL past the last.
TSLLM_API const char* tsllm_instruction_set(int32_t index);
// Whether the instruction set of that index multiplies bfloat16 by bfloat16 on this processor.
TSLLM_API int32_t tsllm_has_bfloat16_products(int32_t index);

TSLLM_API tsllm_runtime* tsllm_runtime_new(const char* instruction_set, int32_t threads);
TSLLM_API void tsllm_runtime_free(tsllm_runtime*);

// Tells a new runtime, before any other call, each processor's core and NUMA node. Threads that do not fit on one node
// then span the nodes, and so do the weights that are made from it. If `pins` is 0, threads are bound to nodes at most,
// and never to cores. The calling thread is never bound. Returns the number of nodes that it spans, or 0 on failure.
TSLLM_API int32_t tsllm_place_threads(tsllm_runtime*, const int32_t* cores, const int32_t* nodes, int32_t processors,
                                      int32_t pins);

// From the next job on, only so many of the runtime's threads work, and the others sleep. No result changes.
// The count is clamped to 1..threads. Any thread may call this, also during another call.
TSLLM_API void tsllm_limit_threads(tsllm_runtime*, int32_t count);

// The most working memory that any call has needed so far.
TSLLM_API int64_t tsllm_scratch_bytes(const tsllm_runtime*);

// From now on, writes into `counts` how many tasks each job of the threads has, for up to `size` jobs. NULL stops it.
TSLLM_API void tsllm_count_tasks(tsllm_runtime*, int32_t* counts, int32_t size);

// Compares the runtime's kernels with the portable ones on a small random model.
TSLLM_API int32_t tsllm_self_check(tsllm_runtime*, int32_t weight_format, int32_t kv_format);

// Bytes a second that the runtime's threads read from a buffer of this size: the median pass, or 0 on failure.
TSLLM_API double tsllm_read_bandwidth(tsllm_runtime*, int64_t bytes);

// `source` is [rows][columns] in a float format. With B = ceil(columns / 32), `scales` is [rows][B / group]
// float16, and `values` is [rows][B][32] int8 or [rows][B][16] pairs of indices into the int4 levels.
TSLLM_API int32_t tsllm_quantize(tsllm_runtime*, const void* source, int32_t source_format, int32_t rows,
                                 int32_t columns, int32_t format, int32_t group, void* values, void* scales);

// Rounds `size` inputs of a matrix to int4, in order. `weights`, `shifts`, `indices` and `misses` are [size][outputs].
// Input j aims at weights[j] + shifts[j] + the sum over i < j of feedback[i][j] * misses[i], where a miss is a weight
// less its rounding. Each output gets the float16 scale with the least sum of costs[j] * (aim - rounding)^2.
TSLLM_API int32_t tsllm_round_block(tsllm_runtime*, const float* weights, const float* shifts, const float* feedback,
                                    const float* costs, int32_t size, int32_t outputs, uint8_t* indices, void* scales,
                                    float* misses);

TSLLM_API tsllm_packed* tsllm_packed_new(tsllm_runtime*, const tsllm_packed_config*);
TSLLM_API void tsllm_packed_free(tsllm_packed*);
// Copies some rows, which are in the configured format and laid out as in a checkpoint.
// `scales` is [rows][groups] float16, or [rows][groups][2] with each offset after its scale.
TSLLM_API int32_t tsllm_packed_set_rows(tsllm_packed*, int64_t first_row, int32_t rows, const void* values,
                                        const void* scales);
TSLLM_API int32_t tsllm_packed_set_bias(tsllm_packed*, const float* values, int64_t count);
// Sets what the spans with this adapter number add to a single matrix's product. NULL removes it.
TSLLM_API int32_t tsllm_packed_set_adapter(tsllm_packed*, int32_t number, const tsllm_adapter*);

TSLLM_API tsllm_cache* tsllm_cache_new(tsllm_runtime*, const tsllm_cache_config*);
// The same keys and values, for queries that have another number of heads. The cache must outlive its view.
TSLLM_API tsllm_cache* tsllm_cache_view(tsllm_cache*, int32_t heads);
TSLLM_API void tsllm_cache_free(tsllm_cache*);
TSLLM_API const tsllm_region* tsllm_cache_region(const tsllm_cache*);

TSLLM_API tsllm_model* tsllm_model_new(tsllm_runtime*, const tsllm_model_config*);
TSLLM_API void tsllm_model_free(tsllm_model*);
// Appends a block. `block` points to the structure in blocks.h that goes with `kind`.
TSLLM_API int32_t tsllm_model_add(tsllm_model*, int32_t kind, const void* block);
// The parts of the recurrent state, in the order of their blocks; NULL past the last. Valid until a block is added.
TSLLM_API const tsllm_region* tsllm_model_state_region(const tsllm_model*, int32_t index);

// Every span's keys and values are written before any is read, so a span may attend to blocks that
// another fills in the same step. A state slot that one span stores to may not be another's source.
// A row's logits are the same bits whatever else the step holds.
TSLLM_API int32_t tsllm_forward(tsllm_model*, const tsllm_step*);
// Copies a stream's first rows, as the last step left them, to `out`: [rows][hidden]. Residual streams come last.
TSLLM_API int32_t tsllm_read_stream(const tsllm_model*, int32_t stream, int32_t rows, float* out);

// Runs `count` of the blocks of a model that has no head, from number `first` on. `states` is [tokens][hidden]: it
// fills stream 0 before them, and takes that stream afterwards.
TSLLM_API int32_t tsllm_run_blocks(tsllm_model*, const tsllm_step*, int32_t first, int32_t count, float* states);

TSLLM_API int32_t tsllm_sample(tsllm_runtime*, tsllm_sample_row* rows, int32_t count, int32_t vocab);

// The rest serves models whose other layers run elsewhere. Input and output rows are floats, padded to a
// multiple of 32. An input's padding must be zeros.

TSLLM_API int32_t tsllm_packed_read_rows(tsllm_packed*, const int64_t* rows, int32_t count, float* out);
// The first counts[0] rows of `x` meet `first_matrix`, and so on. Without counts, all of them meet that one.
TSLLM_API int32_t tsllm_packed_multiply(tsllm_packed*, int32_t first_matrix, int32_t matrices, const int64_t* counts,
                                        int32_t rows, const float* x, float* out);
// Applies an activation, whose u is 1, to a multiple of 32 floats in place.
TSLLM_API int32_t tsllm_activate(tsllm_runtime*, const tsllm_activation*, float* x, int64_t size);
// Of the step, only the spans and the tables matter. Keys and values are cached before any is read.
TSLLM_API int32_t tsllm_attend(tsllm_cache*, const tsllm_step*, const tsllm_attend_call*);

#ifdef __cplusplus
}
#endif
