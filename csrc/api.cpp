// The C ABI: owns the objects, and keeps exceptions from crossing it.
#include <algorithm>
#include <chrono>
#include <cstring>
#include <string>

#include "model/model.h"
#include "model/single_ops.h"
#include "runtime/self_check.h"
#include "sampling/sampler.h"
#include "weights/matrix.h"

using namespace tsllm;

struct tsllm_runtime {
  tsllm_runtime(const Kernels& kernels, int threads)
      : pool(threads), runtime{kernels, pool, scratch, arena}, sampler(runtime) {}
  Pool pool;
  Scratch scratch;
  Arena arena;
  Runtime runtime;
  Sampler sampler;
};

struct tsllm_model : Model {
  using Model::Model;
};

static thread_local std::string last_error;

template <class F> static int32_t guarded(F f) {
  try {
    f();
    return 0;
  } catch (const std::exception& error) {
    last_error = error.what();
    return 1;
  }
}

int32_t tsllm_abi_version(void) { return TSLLM_ABI_VERSION; }
const char* tsllm_last_error(void) { return last_error.c_str(); }

const char* tsllm_instruction_set(int32_t index) {
  const Kernels* kernels = supported_kernels(index);
  return kernels ? kernels->name : nullptr;
}

int32_t tsllm_has_bfloat16_products(int32_t index) {
  const Kernels* kernels = supported_kernels(index);
  return kernels && kernels->bf16_dots;
}

tsllm_runtime* tsllm_runtime_new(const char* instruction_set, int32_t threads) {
  tsllm_runtime* made = nullptr;
  guarded([&] {
    require(threads >= 1 && threads <= 1024, "threads must be between 1 and 1024");
    for (int i = 0; const Kernels* kernels = supported_kernels(i); i++)
      if (std::strcmp(kernels->name, instruction_set) == 0)
        made = new tsllm_runtime(*kernels, threads);
    require(made, "this processor cannot run that instruction set");
  });
  return made;
}

void tsllm_runtime_free(tsllm_runtime* r) { delete r; }

int32_t tsllm_place_threads(tsllm_runtime* r, const int32_t* cores, const int32_t* nodes, int32_t processors,
                            int32_t pins) {
  int32_t spanned = 0;
  guarded([&] {
    std::vector<Processor> all;
    for (int cpu = 0; cpu < processors; cpu++)
      all.push_back({cores[cpu], nodes[cpu]});
    r->pool.place(std::move(all), pins ? Binding::kCores : Binding::kNodes);
    spanned = r->pool.spanning() ? r->pool.spanning()->shares().size() : 1;
  });
  return spanned;
}

void tsllm_limit_threads(tsllm_runtime* r, int32_t count) { r->pool.limit_threads(count); }

int64_t tsllm_scratch_bytes(const tsllm_runtime* r) { return r->scratch.peak_bytes(); }

void tsllm_count_tasks(tsllm_runtime* r, int32_t* counts, int32_t size) { r->pool.count_tasks(counts, size); }

int32_t tsllm_self_check(tsllm_runtime* r, int32_t weight_format, int32_t kv_format) {
  return guarded([&] { self_check(r->runtime, {weight_format, kv_format}); });
}

double tsllm_read_bandwidth(tsllm_runtime* r, int64_t bytes) {
  double rates[9] = {};
  guarded([&] {
    constexpr int kFloats = 1 << 18; // in a task
    const int tasks = int(bytes / sizeof(float) / kFloats);
    require(tasks > 0, "measure with at least 1 MiB");
    const size_t count = size_t(tasks) * kFloats;
    Pages pages(count * sizeof(float));
    float* data = pages.take<float>(count);
    std::fill_n(data, count, 1.0f);
    for (double& rate : rates) {
      const auto start = std::chrono::steady_clock::now();
      r->pool.run(tasks, [&](int task, int) { r->runtime.kernels.largest(data + size_t(task) * kFloats, kFloats); });
      const std::chrono::duration<double> seconds = std::chrono::steady_clock::now() - start;
      rate = count * sizeof(float) / seconds.count();
    }
  });
  std::sort(std::begin(rates), std::end(rates));
  return rates[std::size(rates) / 2];
}

int32_t tsllm_quantize(tsllm_runtime* r, const void* source, int32_t source_format, int32_t rows, int32_t columns,
                       int32_t format, int32_t group, void* values, void* scales) {
  return guarded([&] {
    quantize_rows(r->runtime, source, source_format, rows, columns, format, group, (uint8_t*)values, (Half*)scales);
  });
}

int32_t tsllm_round_block(tsllm_runtime* r, const float* weights, const float* shifts, const float* feedback,
                          const float* costs, int32_t size, int32_t outputs, uint8_t* indices, void* scales,
                          float* misses) {
  return guarded([&] {
    require(outputs > 0, "a matrix needs at least one output");
    round_block(r->runtime,
                {weights, shifts, feedback, costs, size_t(outputs), size, outputs, indices, (Half*)scales, misses});
  });
}

tsllm_model* tsllm_model_new(tsllm_runtime* r, const tsllm_model_config* config) {
  tsllm_model* made = nullptr;
  guarded([&] { made = new tsllm_model(r->runtime, *config); });
  return made;
}

void tsllm_model_free(tsllm_model* m) { delete m; }

int32_t tsllm_model_add(tsllm_model* m, int32_t kind, const void* block) {
  return guarded([&] { m->add(kind, block); });
}

const tsllm_region* tsllm_model_state_region(const tsllm_model* m, int32_t index) {
  return size_t(index) < m->state_regions().size() ? &m->state_regions()[index] : nullptr;
}

int32_t tsllm_forward(tsllm_model* m, const tsllm_step* step) {
  return guarded([&] { m->forward(*step); });
}

int32_t tsllm_run_blocks(tsllm_model* m, const tsllm_step* step, int32_t first, int32_t count, float* states) {
  return guarded([&] { m->run_blocks(*step, first, count, states); });
}

int32_t tsllm_read_stream(const tsllm_model* m, int32_t stream, int32_t rows, float* out) {
  return guarded([&] { m->read_stream(stream, rows, out); });
}

int32_t tsllm_sample(tsllm_runtime* r, tsllm_sample_row* rows, int32_t count, int32_t vocab) {
  return guarded([&] { r->sampler.sample(rows, count, vocab); });
}

tsllm_packed* tsllm_packed_new(tsllm_runtime* r, const tsllm_packed_config* config) {
  tsllm_packed* made = nullptr;
  guarded([&] { made = new tsllm_packed(r->runtime, *config); });
  return made;
}

void tsllm_packed_free(tsllm_packed* packed) { delete packed; }

int32_t tsllm_packed_set_rows(tsllm_packed* packed, int64_t first_row, int32_t rows, const void* values,
                              const void* scales) {
  return guarded([&] { packed->set_rows(first_row, rows, values, scales); });
}

int32_t tsllm_packed_set_bias(tsllm_packed* packed, const float* values, int64_t count) {
  return guarded([&] { packed->set_bias(values, count); });
}

int32_t tsllm_packed_set_adapter(tsllm_packed* packed, int32_t number, const tsllm_adapter* adapter) {
  return guarded([&] { adapter ? packed->set_adapter(number, *adapter) : packed->remove_adapter(number); });
}

int32_t tsllm_packed_read_rows(tsllm_packed* packed, const int64_t* rows, int32_t count, float* out) {
  return guarded([&] { read_rows(*packed, rows, count, out); });
}

int32_t tsllm_packed_multiply(tsllm_packed* packed, int32_t first_matrix, int32_t matrices, const int64_t* counts,
                              int32_t rows, const float* x, float* out) {
  return guarded([&] { multiply_groups(*packed, first_matrix, matrices, counts, rows, x, out); });
}

int32_t tsllm_activate(tsllm_runtime* r, const tsllm_activation* activation, float* x, int64_t size) {
  return guarded([&] { activate(r->runtime, *activation, x, size); });
}

tsllm_cache* tsllm_cache_new(tsllm_runtime* r, const tsllm_cache_config* config) {
  tsllm_cache* made = nullptr;
  guarded([&] { made = new tsllm_cache(r->runtime, *config); });
  return made;
}

tsllm_cache* tsllm_cache_view(tsllm_cache* c, int32_t heads) {
  tsllm_cache* made = nullptr;
  guarded([&] {
    tsllm_cache_config config = c->config;
    config.heads = heads;
    made = new tsllm_cache(c->runtime, config, c);
  });
  return made;
}

void tsllm_cache_free(tsllm_cache* c) { delete c; }

const tsllm_region* tsllm_cache_region(const tsllm_cache* c) { return &c->region(); }

int32_t tsllm_attend(tsllm_cache* c, const tsllm_step* step, const tsllm_attend_call* call) {
  return guarded([&] { cache_and_attend(*c, *step, *call); });
}
