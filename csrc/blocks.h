// The part of the C ABI that describes a model: the blocks that a step runs, in order.
//
// Blocks read and write streams, each a row of `hidden` floats for every token. Vectors are copied.
// Packed weights and caches are not, and must outlive the model. Whatever is optional is absent when zeroed.
#pragma once

#include <stdint.h>

typedef struct tsllm_packed tsllm_packed;
typedef struct tsllm_cache tsllm_cache;

enum { TSLLM_STREAMS = 4 };

enum tsllm_block_kind {
  TSLLM_EMBED,
  TSLLM_ADD,
  TSLLM_ATTENTION,
  TSLLM_LATENT_ATTENTION,
  TSLLM_MLP,
  TSLLM_EXPERTS,
  TSLLM_SHORT_CONV,
  TSLLM_DELTA_RULE,
  TSLLM_LAYER_INPUT,
  TSLLM_KEEP_WANTED,
  TSLLM_HEAD,
  TSLLM_LAYER_NORM,
  TSLLM_ADD_GIVEN,
  TSLLM_MAMBA2,
  TSLLM_EXPAND_STREAMS,
  TSLLM_HYPER_CONNECTION,
  TSLLM_INJECT_STREAMS,
  TSLLM_NGRAM_EMBEDDING
};

typedef struct {
  const float* data;
  int32_t size;
} tsllm_vector;

// An RMS norm.
typedef struct {
  tsllm_vector weight;
  float eps;
} tsllm_norm;

// output = scale * block(norm(input)), plus the output's earlier value if `accumulate` is set.
// As a block of its own, TSLLM_ADD, it has nothing in the middle.
typedef struct {
  tsllm_norm norm; // optional
  int32_t input, output, accumulate;
  float scale;
} tsllm_wiring;

// g * sigmoid(g * (linear + cubic * g^2)) * (u + up_offset), where g is the gate capped at `limit` and
// u is the up projection clamped to it. SiLU and the tanh form of GELU are cases of this.
typedef struct {
  float linear, cubic, limit, up_offset;
  int32_t exact_gelu;   // the normal distribution's Phi(g) replaces the sigmoid
  int32_t squared_relu; // max(g, 0) replaces the sigmoid
} tsllm_activation;

// scale * table[token], or the embedding that the step gives; plus a row of each vector.
typedef struct {
  const tsllm_packed* table;
  int32_t output;
  float scale;
  tsllm_vector positions, segments; // optional; [any number][hidden]
} tsllm_embed;

// Adds a later part of the embeddings that the step gives.
typedef struct {
  int32_t stream, part;
} tsllm_add_given;

// From `source` into `stream`, which may be the same.
typedef struct {
  tsllm_vector weight, bias;
  float eps;
  int32_t stream, source;
} tsllm_layer_norm;

// Makes attention sparse: a query sees its `top_groups` best groups of consecutive tokens, and its own unfinished one.
// A group's key is key_norm(the mean of its tokens' keys), and the attention's rope turns it as the first of them. Its
// score is the sum over the heads of relu(query . key). The earlier group wins a tie.
typedef struct {
  const tsllm_packed *query, *key;
  tsllm_norm query_norm, key_norm; // of a head
  float* cache;                    // [blocks][TSLLM_KV_BLOCK / group_size][head_dim rounded up to 16]
  int32_t blocks;                  // those of the attention's cache, with the same ids
  int32_t heads, head_dim, group_size, top_groups;
} tsllm_indexer;

// Without `key`, it reads what another block has cached. Without `query`, it only caches.
typedef struct {
  tsllm_wiring wiring;
  const tsllm_packed *query, *key, *out;
  const tsllm_packed* value;                   // optional: without it, the key's projection serves as both
  const tsllm_packed* gate;                    // optional: its sigmoid multiplies the heads' output
  tsllm_norm query_norm, key_norm, value_norm; // optional; each spans one head, or all of them
  tsllm_vector sinks;                          // optional; [heads]
  tsllm_cache* cache;
  int32_t layer;  // within the cache
  int32_t group;  // which of a span's block tables belongs to the cache
  int32_t window; // positions that a query sees, itself included; 0 for all
  int32_t rope;   // an index into the model's ropes, or -1
  float scale, softcap;
  // Queries grow by 1 + growth * log(1 + floor(position / growth_period)).
  float growth;
  int32_t growth_period;
  int32_t looks_ahead; // a query sees up to its horizon, rather than up to itself
  int32_t radius;      // in place of a window: the positions that a query sees on each side; 0 for all
  // Optional, and added to the scores: [heads][2 * n + 1], for a key's position less the query's from -n to n.
  tsllm_vector position_bias;
  tsllm_indexer indexer; // optional
} tsllm_attention;

// Multi-head latent attention. Without `latent`, it reads what another block has cached. Without `query`, it only
// caches.
typedef struct {
  tsllm_wiring wiring;
  const tsllm_packed* query_down; // optional: with its norm, it comes before `query`
  const tsllm_packed *query, *latent;
  const tsllm_packed *key_up, *value_up; // as in weights/head_products.h; the former is transposed
  const tsllm_packed* out;
  tsllm_norm query_norm, latent_norm;
  tsllm_cache* cache;          // of one KV head, half the size of `rank` and `rope_dim`, each rounded up to 32
  int32_t layer, group, rope;  // as in tsllm_attention
  int32_t interleaved;         // the rope turns neighbours together
  int32_t rank, rope_dim;      // `latent` gives the latent, and then the rotary key
  int32_t nope_dim, value_dim; // a query has nope_dim numbers, and then rope_dim
  float scale, growth;
  int32_t growth_period;
} tsllm_latent_attention;

typedef struct {
  tsllm_wiring wiring;
  const tsllm_packed *gate, *up, *down; // without `up`, u is 1
  const tsllm_packed* output_gate;      // optional: the sigmoid of its one output multiplies the result
  tsllm_activation activation;
} tsllm_mlp;

typedef struct {
  const tsllm_packed* projection;
  tsllm_norm norm;           // optional: replaces the wiring's norm, for the router alone
  tsllm_vector choice_bias;  // optional: added to the scores that choose, not to the weights
  tsllm_vector expert_scale; // multiplies each expert's weight
  int32_t top_k;
  int32_t sigmoid;            // scores are sigmoids rather than a softmax
  int32_t normalize;          // the chosen weights are scaled to add up to 1
  int32_t groups, top_groups; // only the groups whose best experts score highest are open
  int32_t group_best;         // how many of those count: one or two
} tsllm_router;

typedef struct {
  tsllm_wiring wiring;
  tsllm_router router;
  const tsllm_packed *gate, *up, *down;        // a matrix for each expert; without `up`, u is 1
  const tsllm_packed *to_latent, *from_latent; // optional: they come before and after the experts, but not the router
  tsllm_activation activation;
} tsllm_experts;

// A causal filter on each channel.
typedef struct {
  tsllm_vector taps; // [channels][width], oldest first
  tsllm_vector bias; // optional
  int32_t width;
} tsllm_filter;

// out(out_gate * filter(in_gate * value))
typedef struct {
  tsllm_wiring wiring;
  const tsllm_packed *in_gate, *out_gate, *value, *out;
  tsllm_filter filter;
} tsllm_short_conv;

// The gated delta rule (Yang, Kautz and Hatamizadeh, 2024).
typedef struct {
  tsllm_wiring wiring;
  const tsllm_packed *qkv, *gate, *decay, *strength, *out;
  tsllm_filter filter;               // on qkv, followed by SiLU
  tsllm_vector log_rate, decay_bias; // a head's state shrinks by exp(-exp(log_rate) * softplus(decay + decay_bias))
  tsllm_norm out_norm;               // of each head
  int32_t key_heads, value_heads, key_dim, value_dim;
  int32_t sigmoid_gate; // the gate's sigmoid multiplies the heads' output, rather than its SiLU
} tsllm_delta_rule;

// Mamba-2 (Dao and Gu, 2024). Each channel has a state of `state_dim` numbers, and a group's heads share B and C.
typedef struct {
  tsllm_wiring wiring;
  const tsllm_packed *gate, *xbc, *step, *out;
  tsllm_filter filter;                    // on xbc, followed by SiLU
  tsllm_vector log_rate, step_bias, skip; // [heads]
  tsllm_norm out_norm;                    // of each group, after the gate; its weight spans all groups
  int32_t heads, head_dim, groups, state_dim;
  float min_step, max_step;
} tsllm_mamba2;

// An MLP whose up projection is replaced by an input of this layer's own:
// mix_scale * (context_norm(context_scale * context(source)) + table_scale * table[token]).
typedef struct {
  tsllm_wiring wiring;
  const tsllm_packed *gate, *out, *context, *table; // the table is optional
  tsllm_norm context_norm;
  tsllm_activation activation;
  int32_t source;       // a stream
  int32_t first_column; // of this layer's part of the table
  float context_scale, table_scale, mix_scale;
} tsllm_layer_input;

// Starts several residual streams as copies of one, or from a token's given embedding if that has a part for each.
// Only the next three kinds of block use them, whose norms take each stream by itself, with its part of the weight.
typedef struct {
  int32_t input, streams;
} tsllm_expand_streams;

// output = the mean over the residual streams x of n * sigmoid(up(silu(down(n) / streams))), where n = norm(x).
typedef struct {
  tsllm_norm norm;
  const tsllm_packed *down, *up;
  const tsllm_packed* inject; // optional: 2 * sigmoid(inject(n) / streams) becomes each stream's weight
  int32_t output;
} tsllm_hyper_connection;

// Adds the input to each residual stream, times the weight from the last hyper-connection.
typedef struct {
  int32_t input;
} tsllm_inject_streams;

// Adds g + silu(filter(filter_norm(g))) to each residual stream x, where e has a row of the table for each head, and
// g = value(e) * sigmoid(signed_sqrt(key_norm(key(e)) . query_norm(x) / sqrt(hidden))).
// The heads are divided evenly among the n-grams of 2 to `ngram_size` tokens that end here. A head's row is
// offset + hash % size, and the hash is the XOR over i of multipliers[i] * the token i places back.
typedef struct {
  const tsllm_packed *table, *key, *value;
  const int64_t *multipliers, *head_sizes, *head_offsets; // [ngram_size], [heads] and [heads]; they are copied
  tsllm_norm key_norm, query_norm, filter_norm;
  tsllm_filter filter;
  int32_t dilation; // tokens from one of the filter's taps to the next
  int32_t ngram_size, heads;
  int32_t boundary; // an earlier token of this id, or the sequence's start, makes all tokens before it count as this
} tsllm_ngram_embedding;

// Drops the tokens that want no logits. It follows the last block that writes to a cache or a state.
typedef struct {
  int32_t streams; // a bit for each that is still needed; bit TSLLM_STREAMS is for all the residual streams
} tsllm_keep_wanted;

typedef struct {
  const tsllm_packed* projection; // optional: without it, the result is the hidden states
  tsllm_norm norm;
  int32_t input;
  float scale, softcap;
} tsllm_head;
