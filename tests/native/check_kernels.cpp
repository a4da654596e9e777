// The kernels' tests as a program of their own, so that they run under qemu, SIMDe and sanitizers.
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <numeric>
#include <string>

#include "check_products.h"
#include "model/single_ops.h"
#include "runtime/random.h"
#include "runtime/self_check.h"
#include "sampling/sampler.h"
#include "weights/matrix.h"

namespace tsllm {
extern const Kernels kernels_amx_model;
}

using namespace tsllm;

static void check_model(Runtime runtime, const TestModel& model) {
  self_check(runtime, model);
  const std::vector<float> whole = test_logits(runtime, model, model.tokens);
  for (const int chunk : {1, 5, 17})
    require(test_logits(runtime, model, chunk) == whole, "logits depend on how tokens are cut into steps");
}

static void check_models(Runtime runtime) {
  constexpr int kKvFormats[] = {TSLLM_INT16, TSLLM_F16, TSLLM_INT8};
  for (int format = TSLLM_F32; format <= TSLLM_INT6; format++) {
    check_model(runtime, {format, TSLLM_F32});
    check_model(runtime, {format, kKvFormats[format % 3], 33, 31, 7, 1, 6, 97, 35, 3});
  }
  // One pair of blocks, which the two threads share when a step has one chunk of rows.
  check_model(runtime, {TSLLM_INT8_ROTATED, TSLLM_INT16, 64, 64, 2, 1, 32, 20, 21, 9});
  // Past a segment and past a chunk of rows, with a window that leaves whole segments out.
  check_model(runtime, {TSLLM_BF16, TSLLM_F32, 16, 16, 2, 1, 16, 20, 530, 40});
  check_model(runtime, {TSLLM_INT8, TSLLM_INT16, 32, 32, 1, 1, 8, 20, 300, 270});
  check_model(runtime, {TSLLM_F32, TSLLM_INT8, 16, 16, 2, 1, 88, 20, 40, 19});
}

static void check_quantizer(Runtime runtime) {
  constexpr int kRows = 19, kColumns = 70, kBlocks = 3;
  Random random(3);
  std::vector<float> source(kRows * kColumns);
  for (size_t i = kColumns; i < source.size(); i++) // the first row stays zero
    source[i] = float(std::pow(random.uniform() - 0.5, 3));
  for (const int format : {TSLLM_INT8, TSLLM_INT8_ROTATED, TSLLM_INT4}) {
    const auto bytes = [&](Runtime on) {
      const size_t values = kRows * row_bytes(format, kColumns);
      std::vector<uint8_t> out(values + kRows * kBlocks * sizeof(Half));
      quantize_rows(on, source.data(), TSLLM_F32, kRows, kColumns, format, is_8_bit(format) ? kBlocks : 1, out.data(),
                    (Half*)&out[values]);
      return out;
    };
    require(bytes(runtime) == bytes(runtime.with(portable_kernels())), "quantized bytes depend on the processor");
  }
}

static void check_sampler(Runtime runtime) {
  constexpr int kVocab = 1031, kDraws = 64;
  Random random(4);
  std::vector<float> logits(kVocab);
  for (float& logit : logits)
    logit = float(8 * random.uniform());
  const int32_t history[] = {0, 5, kVocab - 1, 5};
  const auto tokens = [&](Runtime on) {
    std::vector<tsllm_sample_row> draws;
    for (int i = 0; i < kDraws; i++)
      draws.push_back({logits.data(), history, uint64_t(i), 2, 4, i % 3 * 400, i % 4 * 0.5f, i % 2 ? 0.6f : 1.0f,
                       i % 5 * 0.1f, 1.2f, 0.3f, 0.1f, -1});
    Sampler(on).sample(draws.data(), kDraws, kVocab);
    std::vector<int> chosen;
    for (const tsllm_sample_row& draw : draws)
      chosen.push_back(draw.token);
    return chosen;
  };
  require(tokens(runtime) == tokens(runtime.with(portable_kernels())), "sampled tokens depend on the processor");
}

static std::vector<float> noise(Random& random, size_t count) {
  std::vector<float> values(count);
  for (float& value : values)
    value = float(2 * random.uniform() - 1);
  return values;
}

static void check_rounding(Runtime runtime) {
  constexpr int kOutputs = 67, kSize = kBlock * kOutputs;
  Random random(7);
  const std::vector<float> weights = noise(random, kSize), shifts(kSize, 0.01f), costs(kBlock, 1);
  std::vector<float> feedback = noise(random, kBlock * kBlock);
  for (float& each : feedback)
    each *= 0.1f;
  const auto misses = [&](Runtime on) {
    std::vector<float> out(kSize);
    std::vector<uint8_t> indices(kSize);
    std::vector<Half> scales(kOutputs);
    round_block(on, {weights.data(), shifts.data(), feedback.data(), costs.data(), kOutputs, kBlock, kOutputs,
                     indices.data(), scales.data(), out.data()});
    return out;
  };
  const std::vector<float> got = misses(runtime);
  require(std::all_of(got.begin(), got.end(), [](float miss) { return std::fabs(miss) < 0.5f; }), "a weight is lost");
  require(got == misses(runtime.with(portable_kernels())), "rounding with feedback depends on the processor");
}

static void check_packed_weights(Runtime runtime) {
  constexpr int kOutputs = 37, kPadded = 64, kInputs = 64, kRows = 21;
  const int64_t counts[] = {1, 0, kRows - 1};
  Random random(5);
  const std::vector<float> weights = noise(random, 3 * kOutputs * kInputs), x = noise(random, kRows * kInputs);
  PackedWeights packed(runtime, {TSLLM_F32, 3, kOutputs, kInputs, 1, nullptr});
  packed.set_rows(0, 3 * kOutputs, weights.data(), nullptr);
  std::vector<float> out(kRows * kPadded);
  multiply_groups(packed, 0, 3, counts, kRows, x.data(), out.data());
  for (int row = 0; row < kRows; row++)
    for (int output = 0; output < kOutputs; output++) {
      const float* w = &weights[((row ? 2 : 0) * kOutputs + output) * kInputs];
      const double expected = std::inner_product(w, w + kInputs, &x[row * kInputs], 0.0);
      require(std::fabs(out[row * kPadded + output] - expected) < 1e-4,
              "a row met the wrong matrix of the packed weights");
    }
}

static void check_soft_cap_and_sink(Runtime runtime, int format, double allowed) {
  constexpr int kTokens = 21, kSize = 10;
  Random random(6);
  const std::vector<float> x = noise(random, kTokens * kSize); // the queries, the keys and the values
  KvCache cache(runtime, {1, 1, 1, kSize, format, 2});
  const int32_t table[] = {1, 0};
  const tsllm_span span = {0, kTokens, 0, 0, 2, -1, 0, 0};
  const tsllm_heads heads = {x.data(), kSize, 0};
  const float sink = 0.7f, scale = 3, cap = 2;
  std::vector<float> out(x.size());
  cache_and_attend(cache, {&span, nullptr, table, nullptr, nullptr, 1, kTokens, 2, 0, 0, 0, nullptr},
                   {heads, heads, heads, &sink, out.data(), 0, 0, scale, cap});
  for (int query = 0; query < kTokens; query++) {
    double total = std::exp(sink), sum = 0;
    for (int key = 0; key <= query; key++) {
      const float* k = &x[key * kSize];
      const double weight =
          std::exp(cap * std::tanh(scale * std::inner_product(k, k + kSize, &x[query * kSize], 0.0) / cap));
      total += weight;
      sum += weight * k[0];
    }
    require(std::fabs(out[query * kSize] - sum / total) < allowed, "attention with a soft cap and a sink is wrong");
  }
}

// Many rows go to AMX's tiles, and few to its vectors, which check_model() compares. Both must also give VNNI's bits.
static void check_tiles_against(Runtime tiles, const Kernels& vectors) {
  for (const TestModel& model : {TestModel{TSLLM_INT8_ROTATED, TSLLM_INT16, 64, 704, 4, 2, 72, 20, 70, 33},
                                 TestModel{TSLLM_INT4, TSLLM_INT8, 64, 96, 3, 1, 136, 20, 40, 19},
                                 TestModel{TSLLM_INT6, TSLLM_INT16, 64, 96, 3, 1, 16, 20, 20, 19},
                                 TestModel{TSLLM_INT4_OFFSET, TSLLM_INT16, 32, 32, 53, 1, 6, 20, 5, 3}})
    require(test_logits(tiles, model, model.tokens) == test_logits(tiles.with(vectors), model, model.tokens),
            "tiles and vectors give different bits");
}

// Those that this processor runs, and the model of AMX wherever the vectors beside it run.
static std::vector<const Kernels*> all_kernels() {
  std::vector<const Kernels*> all;
  for (int i = 0; const Kernels* kernels = supported_kernels(i); i++) {
#ifdef __x86_64__
    if (kernels->name == std::string("avx512_vnni"))
      all.push_back(&kernels_amx_model);
#endif
    all.push_back(kernels);
  }
  return all;
}

// With arguments, it checks only the instruction sets that they name, and lists the others. Emulation is slow.
int main(int count, char** names) {
  try {
    Pool pool(2);
    Scratch scratch;
    Arena arena;
    const std::vector<const Kernels*> all = all_kernels();
    for (const Kernels* kernels : all) {
      if (count > 1 && std::find(names + 1, names + count, std::string(kernels->name)) == names + count) {
        std::printf("%s\n", kernels->name);
        continue;
      }
      const Runtime runtime = {*kernels, pool, scratch, arena};
      if (std::string(kernels->name).rfind("amx", 0) == 0)
        check_tiles_against(runtime, **std::next(std::find_if(all.begin(), all.end(), [](const Kernels* each) {
                              return each->name == std::string("amx_model");
                            })));
      arena.weight_bytes = 0;
      check_products(runtime);
      arena.weight_bytes = SIZE_MAX / 2; // from here on the weights stream, on processors where any do
      check_models(runtime);
      check_quantizer(runtime);
      check_rounding(runtime);
      check_packed_weights(runtime);
      check_soft_cap_and_sink(runtime, TSLLM_F32, 1e-5);
      check_soft_cap_and_sink(runtime, TSLLM_INT16, 1e-3);
      check_soft_cap_and_sink(runtime, TSLLM_INT8, 1e-2);
      check_sampler(runtime);
      std::printf("%s ok\n", kernels->name);
    }
  } catch (const std::exception& error) {
    std::printf("failed: %s\n", error.what());
    return 1;
  }
}
