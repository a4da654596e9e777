#include "runtime/self_check.h"

#include <algorithm>
#include <cmath>

#include "model/kv_cache.h"
#include "model/model.h"
#include "runtime/random_weights.h"

namespace tsllm {
namespace {

// Sparse attention and an n-gram embedding, on two residual streams whose mix is added to stream 0. The indexer's
// queries are zero, so that the first groups always win: rounding could settle a near tie either way.
void add_hyper_blocks(Model& model, RandomWeights& w, tsllm_cache& cache, const TestModel& t) {
  const int h = t.hidden, q = t.heads * t.head_dim, kv = t.kv_heads * t.head_dim, blocks = cache.config.blocks;
  const auto add = [&](int kind, const auto& block) { model.add(kind, &block); };
  const auto connection = [&] {
    return tsllm_hyper_connection{w.norm(2 * h), w.matrix(9, 2 * h), w.matrix(2 * h, 9), w.matrix(2, 2 * h), 2};
  };
  const int64_t multipliers[] = {1000003, -7919, 104729}, sizes[] = {19, 23}, offsets[] = {0, 19};
  const tsllm_norm small = {w.vector(2 * h, 0.1f, 0.05f), 1e-5f};
  add(TSLLM_EXPAND_STREAMS, tsllm_expand_streams{0, 2});
  add(TSLLM_NGRAM_EMBEDDING, tsllm_ngram_embedding{w.matrix(42, 9),
                                                   w.matrix(2 * h, 18),
                                                   w.matrix(h, 18),
                                                   multipliers,
                                                   sizes,
                                                   offsets,
                                                   small,
                                                   w.norm(2 * h),
                                                   small,
                                                   {w.vector(4 * h, 0, 1), {}, 2},
                                                   3,
                                                   3,
                                                   2,
                                                   1});
  add(TSLLM_HYPER_CONNECTION, connection());
  tsllm_attention a = {};
  a.wiring = {{}, 2, 3, false, 1};
  a.query = w.matrix(q, h), a.key = w.matrix(kv, h), a.value = w.matrix(kv, h), a.out = w.matrix(h, q);
  a.cache = &cache, a.layer = 2, a.scale = 1 / std::sqrt(float(t.head_dim));
  const tsllm_norm zero = {w.vector(t.head_dim, 0, 0), 1e-5f};
  float* keys = const_cast<float*>(w.vector(size_t(blocks) * 4 * round_up(t.head_dim, 16), 0, 0).data);
  a.indexer = {
      w.matrix(t.head_dim, h), w.matrix(t.head_dim, h), zero, w.norm(t.head_dim), keys, blocks, 1, t.head_dim, 4, 5};
  add(TSLLM_ATTENTION, a);
  add(TSLLM_INJECT_STREAMS, tsllm_inject_streams{3});
  add(TSLLM_HYPER_CONNECTION, connection());
  add(TSLLM_ADD, tsllm_wiring{{}, 2, 0, true, 0.2f});
}

// The model's logits do not depend on these.
void check_group_scores(Runtime runtime) {
  constexpr int kHeads = 2 * kIndexHeads, kWidth = 48, kKeys = 12;
  RandomWeights w(runtime, TSLLM_F32);
  const float *queries = w.vector(kHeads * kWidth, 0, 1).data, *keys[kKeys];
  for (const float*& key : keys)
    key = w.vector(kWidth, 0, 1).data;
  float got[kKeys], expected[kKeys];
  runtime.kernels.score_groups(queries, kHeads, kWidth, keys, kKeys, got);
  portable_kernels().score_groups(queries, kHeads, kWidth, keys, kKeys, expected);
  if (!std::equal(got, got + kKeys, expected, [](float a, float b) { return std::fabs(a - b) <= 1e-4f; }))
    throw std::runtime_error(std::string("the ") + runtime.kernels.name + " kernels score an indexer's keys wrongly");
}

constexpr int kLatentRank = 88; // padded to a whole tile of values and the half of one

int latent_head_dim(const TestModel& t) {
  return (round_up(kLatentRank, kBlock) + round_up(t.head_dim / 2 * 2, kBlock)) / 2;
}

tsllm_latent_attention latent_attention(tsllm_wiring wiring, RandomWeights& w, tsllm_cache& cache, const TestModel& t) {
  const int h = t.hidden, rank = kLatentRank, rotary = t.head_dim / 2 * 2, nope = 20, value = 12, lowered = 24;
  return {wiring,
          w.matrix(lowered, h),
          w.matrix(t.heads * (nope + rotary), lowered),
          w.matrix(rank + rotary, h),
          w.transposed_heads(t.heads, round_up(rank, kPanel), nope),
          w.matrix(t.heads * round_up(value, kPanel), rank),
          w.matrix(h, t.heads * value),
          w.norm(lowered),
          w.norm(rank),
          &cache,
          0,
          0,
          0,
          true,
          rank,
          rotary,
          nope,
          value,
          0.02f,
          0.1f,
          8};
}

void add_blocks(Model& model, RandomWeights& w, tsllm_cache& cache, tsllm_cache& latents, const TestModel& t) {
  const int h = t.hidden, inner = t.intermediate, q = t.heads * t.head_dim, kv = t.kv_heads * t.head_dim;
  const auto wiring = [&] { return tsllm_wiring{w.norm(h), 0, 0, true, 0.7f}; };
  const auto add = [&](int kind, const auto& block) { model.add(kind, &block); };
  const tsllm_activation silu = {1, 0, INFINITY, 0, false, false}, clamped = {1.6f, 0.07f, 1.5f, 1, false, false};
  const tsllm_activation gelu = {0, 0, INFINITY, 0, true, false}, relu2 = {0, 0, INFINITY, 0, false, true};
  const tsllm_packed* table = w.matrix(t.vocab, h);
  add(TSLLM_EMBED, tsllm_embed{table, 0, 8, w.vector(t.tokens * h, 0, 0.1f), w.vector(h, 0, 0.1f)});
  add(TSLLM_ADD, tsllm_wiring{w.norm(h), 0, 1, false, 1});
  for (int layer = 0; layer < 2; layer++)
    add(TSLLM_ATTENTION, tsllm_attention{wiring(),
                                         w.matrix(q, h),
                                         w.matrix(kv, h),
                                         w.matrix(h, q),
                                         layer ? nullptr : w.matrix(kv, h),
                                         layer ? w.matrix(q, h) : nullptr,
                                         w.norm(t.head_dim),
                                         w.norm(kv),
                                         w.norm(t.head_dim),
                                         w.vector(t.heads, 0, 1),
                                         &cache,
                                         layer,
                                         0,
                                         layer ? 0 : t.window,
                                         0,
                                         1 / std::sqrt(float(t.head_dim)),
                                         layer * 5.0f,
                                         0.1f,
                                         8,
                                         layer,
                                         0,
                                         layer ? w.vector(t.heads * (2 * t.tokens - 1), 0, 1) : tsllm_vector{},
                                         {}});
  add(TSLLM_MLP, tsllm_mlp{wiring(), w.matrix(inner, h), w.matrix(inner, h), w.matrix(h, inner), w.matrix(1, h), silu});
  add(TSLLM_MLP, tsllm_mlp{wiring(), w.matrix(inner, h), nullptr, w.matrix(h, inner), nullptr, gelu});
  add(TSLLM_LAYER_NORM, tsllm_layer_norm{w.vector(h, 1, 0.3f), w.vector(h, 0, 0.1f), 1e-5f, 0, 0});
  // Every expert is chosen, because rounding could settle a near tie either way.
  const tsllm_router router = {w.matrix(2, h), {}, {}, w.vector(2, 1, 0.2f), 2, false, true, 1, 1, 2};
  add(TSLLM_EXPERTS, tsllm_experts{wiring(), router, w.matrix(inner, h, 2), w.matrix(inner, h, 2),
                                   w.matrix(h, inner, 2), nullptr, nullptr, clamped});
  add(TSLLM_SHORT_CONV,
      tsllm_short_conv{wiring(), w.matrix(h, h), w.matrix(h, h), w.matrix(h, h), w.matrix(h, h), w.filter(h)});
  const int values = 2 * t.head_dim, qkv = 2 * 20 + values;
  add(TSLLM_DELTA_RULE, tsllm_delta_rule{wiring(),
                                         w.matrix(qkv, h),
                                         w.matrix(values, h),
                                         w.matrix(2, h),
                                         w.matrix(2, h),
                                         w.matrix(h, values),
                                         w.filter(qkv),
                                         w.vector(2, -2, 1),
                                         w.vector(2, 0, 1),
                                         {w.norm(t.head_dim).weight, 0.01f},
                                         1,
                                         2,
                                         20,
                                         t.head_dim,
                                         false});
  // These add little, or the differences that rounding makes would grow with the model.
  const auto faint = [&] { return tsllm_wiring{w.norm(h), 0, 0, true, 0.2f}; };
  add(TSLLM_MAMBA2,
      tsllm_mamba2{faint(), w.matrix(80, h), w.matrix(100, h), w.matrix(4, h), w.matrix(h, 80), w.filter(100),
                   w.vector(4, -2, 1), w.vector(4, 0, 1), w.vector(4, 1, 0.3f), w.norm(80), 4, 20, 2, 5, 0.1f, 1.5f});
  add(TSLLM_EXPERTS, tsllm_experts{faint(), router, w.matrix(inner, 40, 2), nullptr, w.matrix(40, inner, 2),
                                   w.matrix(40, h), w.matrix(h, 40), relu2});
  add_hyper_blocks(model, w, cache, t);
  add(TSLLM_LATENT_ATTENTION, latent_attention(faint(), w, latents, t));
  add(TSLLM_KEEP_WANTED, tsllm_keep_wanted{0b11});
  add(TSLLM_LAYER_INPUT, tsllm_layer_input{wiring(), w.matrix(9, h), w.matrix(h, 9), w.matrix(9, h), table, w.norm(9),
                                           silu, 1, 5, 0.5f, 3, 0.7f});
  add(TSLLM_HEAD, tsllm_head{table, w.norm(h), 0, 2, 10});
}

} // namespace

std::vector<float> test_logits(Runtime runtime, const TestModel& t, int chunk) {
  const int blocks = ceil_div(t.tokens, kKvBlock), stride = round_up(t.vocab, kPanel);
  RandomWeights weights(runtime, t.weight_format);
  tsllm_cache cache(runtime, {3, t.heads, t.kv_heads, t.head_dim, t.kv_format, blocks});
  tsllm_cache latents(runtime, {1, t.heads, 1, latent_head_dim(t), t.kv_format, blocks});
  const tsllm_rope rope = {weights.vector(t.head_dim / 2, 0.5f, 0.5f), t.head_dim / 2, 1, {}};
  Model model(runtime, {&rope, 1, t.hidden, t.vocab, chunk, 1, t.vocab, false});
  add_blocks(model, weights, cache, latents, t);

  Random random(2);
  std::vector<int32_t> tokens(t.tokens), table(blocks);
  std::generate(tokens.begin(), tokens.end(), [&] { return int32_t(random.bits() % t.vocab); });
  std::generate(table.begin(), table.end(), [next = blocks]() mutable { return --next; });
  std::vector<float> logits(size_t(t.tokens) * stride);
  for (int position = 0; position < t.tokens; position += chunk) {
    const int count = std::min(chunk, t.tokens - position);
    const tsllm_span span = {position, count, count, 0, blocks, position ? 0 : -1, 1, 1};
    const tsllm_store store = {count, 0};
    model.forward({&span, &tokens[position], table.data(), &store, &logits[size_t(position) * stride], 1, count, blocks,
                   1, count, 0, nullptr});
  }
  return logits;
}

void self_check(Runtime runtime, const TestModel& model) {
  check_group_scores(runtime);
  // All but one token, then the last: the tiles of a prefill and those of decoding.
  const int chunk = std::max(1, model.tokens - 1);
  const std::vector<float> got = test_logits(runtime, model, chunk);
  const std::vector<float> expected = test_logits(runtime.with(portable_kernels()), model, chunk);
  // A difference in a float's last bit can change how it is rounded to eight or sixteen.
  const bool is_coarse = input_kind(model.weight_format) != kFloats || model.kv_format == TSLLM_INT8;
  const double allowed = is_coarse ? 2e-2 : model.kv_format == TSLLM_F32 ? 2e-5 : 1e-3;
  const auto compare = [&](size_t begin, size_t end, double most) {
    double error = 0, size = 0;
    for (size_t i = begin; i < end; i++) {
      error += std::pow(got[i] - expected[i], 2);
      size += std::pow(expected[i], 2);
    }
    if (const double relative = std::sqrt(error / size); !(relative <= most))
      throw std::runtime_error(std::string("the ") + runtime.kernels.name +
                               " kernels differ from the portable ones by " + std::to_string(100 * relative) + "%");
  };
  compare(0, got.size(), allowed);
  // The whole would hide a fault in one row. Rounding alone moves a single row further than it moves them all.
  for (size_t stride = got.size() / model.tokens, row = 0; row < got.size(); row += stride)
    compare(row, row + stride, 3 * allowed);
}

} // namespace tsllm
