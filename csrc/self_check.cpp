#include "self_check.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "matrix.h"
#include "model.h"
#include "random.h"

namespace tsllm {
namespace {

std::vector<float> random_floats(Random& random, size_t count, float middle, float reach) {
  std::vector<float> values(count);
  for (float& value : values)
    value = middle + reach * float(2 * random.uniform() - 1);
  return values;
}

void set_random_matrix(Runtime runtime, Random& random, Weights& weights, int format, int layer, int kind, int rows,
                       int columns) {
  const std::vector<float> wide = random_floats(random, size_t(rows) * columns, 0, 1.5f / std::sqrt(float(columns)));
  std::vector<uint8_t> values(rows * row_bytes(format, columns));
  std::vector<Half> scales(is_quantized(format) ? rows * ceil_div(columns, kBlock) : 0);
  if (is_quantized(format)) {
    quantize_rows(runtime, wide.data(), TSLLM_F32, rows, columns, format, values.data(), scales.data());
  } else if (format == TSLLM_F32) {
    std::memcpy(values.data(), wide.data(), values.size());
  } else {
    for (size_t i = 0; i < wide.size(); i++) {
      uint32_t bits;
      const float value = format == TSLLM_F16 ? wide[i] * 0x1p-112f : wide[i]; // to float16's exponent bias
      std::memcpy(&bits, &value, sizeof bits);
      const uint16_t half = format == TSLLM_F16 ? (bits >> 16 & 0x8000) | (bits >> 13 & 0x7fff) : bits >> 16;
      std::memcpy(&values[2 * i], &half, sizeof half);
    }
  }
  weights.set_rows(layer, kind, 0, rows, values.data(), scales.empty() ? nullptr : scales.data());
  if (kind != TSLLM_EMBEDDING)
    weights.set_bias(layer, kind, random_floats(random, rows, 0, 0.1f).data(), rows);
}

void set_random_weights(Runtime runtime, Weights& weights, const tsllm_config& c) {
  Random random(1);
  const int q = c.heads * c.head_dim, kv = c.kv_heads * c.head_dim;
  const struct {
    int kind, rows, columns;
  } matrices[] = {{TSLLM_Q, q, c.hidden},
                  {TSLLM_K, kv, c.hidden},
                  {TSLLM_V, kv, c.hidden},
                  {TSLLM_O, c.hidden, q},
                  {TSLLM_GATE, c.intermediate, c.hidden},
                  {TSLLM_UP, c.intermediate, c.hidden},
                  {TSLLM_DOWN, c.hidden, c.intermediate}};
  set_random_matrix(runtime, random, weights, c.embedding_format, 0, TSLLM_EMBEDDING, c.vocab, c.hidden);
  for (int layer = 0; layer < c.layers; layer++) {
    for (const auto& m : matrices)
      set_random_matrix(runtime, random, weights, c.layer_format, layer, m.kind, m.rows, m.columns);
    for (int norm = TSLLM_FINAL_NORM; norm <= TSLLM_K_NORM; norm++) {
      const int size = norm >= TSLLM_Q_NORM ? c.head_dim : c.hidden;
      weights.set_norm(layer, norm, random_floats(random, size, 1, 0.3f).data(), size);
    }
  }
}

} // namespace

std::vector<float> trial_logits(Runtime runtime, const Trial& t, int chunk) {
  Random random(2);
  const std::vector<float> frequencies = random_floats(random, t.head_dim / 2, 0.5f, 0.5f);
  const int32_t windows[] = {t.window, 0};
  const int blocks = ceil_div(t.tokens, kKvBlock), stride = round_up(t.vocab, kStrip);
  const tsllm_config config = {2,    t.hidden,           t.intermediate,  t.heads,     t.kv_heads, t.head_dim, t.vocab,
                               true, t.weight_format,    t.weight_format, t.kv_format, blocks,     chunk,      1e-5f,
                               1.0f, frequencies.data(), windows};
  Model model(runtime, config);
  set_random_weights(runtime, model.weights, config);

  std::vector<int32_t> tokens(t.tokens), table(blocks);
  std::generate(tokens.begin(), tokens.end(), [&] { return int32_t(random.bits() % t.vocab); });
  std::generate(table.begin(), table.end(), [next = blocks]() mutable { return --next; });
  std::vector<float> logits(size_t(t.tokens) * stride);
  for (int position = 0; position < t.tokens; position += chunk) {
    const int count = std::min(chunk, t.tokens - position);
    const tsllm_span span = {position, count, count, 0};
    model.forward(
        {&span, &tokens[position], table.data(), &logits[size_t(position) * stride], 1, count, blocks, count});
  }
  return logits;
}

void self_check(Runtime runtime, const Trial& trial) {
  // All but one token, then the last: the tiles of a prefill and those of decoding.
  const int chunk = std::max(1, trial.tokens - 1);
  const std::vector<float> got = trial_logits(runtime, trial, chunk);
  const std::vector<float> expected = trial_logits({portable_kernels(), runtime.pool}, trial, chunk);
  double error = 0, size = 0;
  for (size_t i = 0; i < got.size(); i++) {
    error += std::pow(got[i] - expected[i], 2);
    size += std::pow(expected[i], 2);
  }
  // A difference in a float's last bit can change how it is rounded to eight or sixteen.
  const double allowed = is_quantized(trial.weight_format) ? 2e-2 : trial.kv_format == TSLLM_F16 ? 1e-3 : 2e-5;
  if (const double relative = std::sqrt(error / size); !(relative <= allowed))
    throw std::runtime_error(std::string("the ") + runtime.kernels.name + " kernels differ from the portable ones by " +
                             std::to_string(100 * relative) + "%");
}

} // namespace tsllm
