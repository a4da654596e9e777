#include "weights/products.h"

#include "runtime/tasks.h"

namespace tsllm {
namespace {

// A product's tasks: every panel with every chunk of rows.
struct Job {
  Job() = default;
  // `panels` are those of all the products that run together.
  Job(Input& from, const Product& product, int panels)
      : product(product), matrix(product.packed->matrix()), input(from.tiled_for(*product.packed)),
        adaptation(from.batch, product.packed, input), remainders(from.remainders), rows(from.rows),
        chunk(shared_chunk_rows(from.runtime, input, rows, panels)), tasks(ceil_div(rows, chunk) * matrix.panels) {}

  void run(const Kernels& kernels, int task) const {
    const int first = task / matrix.panels * chunk, panel = task % matrix.panels;
    const Product& p = product;
    const LinearTask linear = {&matrix,
                               panel,
                               input,
                               first,
                               std::min(chunk, rows - first),
                               p.out[p.targets ? 0 : first] + panel * kPanel,
                               p.out.stride,
                               p.accumulate,
                               p.scale,
                               p.targets ? p.targets + first : nullptr};
    kernels.linear(linear);
    remainders.add_to(kernels, linear);
    adaptation.add_to(linear);
  }

  Product product;
  Matrix matrix;
  Activations input;
  Adaptation adaptation;
  Remainders remainders;
  int rows, chunk, tasks;
};

} // namespace

Activations take_activations(Runtime runtime, const PackedWeights& consumer, int rows) {
  Activations a = {nullptr, ceil_div(consumer.inputs, kBlock), consumer.input_kind()};
  a.data = runtime.scratch.take<uint8_t>(round_up(rows, tile_rows(runtime.kernels, a)) * tiled_row_bytes(a));
  return a;
}

const Activations& Input::tiled_for(const PackedWeights& packed) {
  Activations& tiled = tiled_[packed.input_kind()];
  if (!tiled.data) {
    tiled = take_activations(runtime, packed, rows);
    for_each_row(runtime.pool, rows,
                 [&](int row) { runtime.kernels.write_row(tiled, row, x_[row], norm_, packed.inputs, eps_); });
    if (const int count = int(batch.refined_rows.size()); count && is_int8(tiled.kind) && !norm_) {
      const Buffer exact = Buffer::take(runtime.scratch, count, packed.inputs);
      for (int index = 0; index < count; index++)
        std::copy_n(x_[batch.refined_rows[index]], packed.inputs, exact[index]);
      remainders = {batch, packed, tiled, exact};
    }
  }
  return tiled;
}

Remainders::Remainders(const Batch& batch, const PackedWeights& consumer, const Activations& rounded, Buffer exact)
    : rows(&batch.refined_rows), tiled(take_activations(consumer.runtime, consumer, int(rows->size()))) {
  const Runtime runtime = consumer.runtime;
  const Buffer widened = Buffer::take(runtime.scratch, int(rows->size()), consumer.inputs);
  for_each_row(runtime.pool, int(rows->size()), [&](int index) {
    runtime.kernels.read_row(rounded, (*rows)[index], widened[index]);
    runtime.kernels.normalize(exact[index], widened[index], nullptr, consumer.inputs, 0, -1, true);
    runtime.kernels.write_row(tiled, index, exact[index], nullptr, consumer.inputs, 0);
  });
}

void Remainders::add_to(const Kernels& kernels, const LinearTask& done) const {
  if (!rows || done.input.kind != tiled.kind)
    return;
  const auto index_of = [&](int row) { return int(std::lower_bound(rows->begin(), rows->end(), row) - rows->begin()); };
  const int begin = index_of(done.first_row), end = index_of(done.first_row + done.rows), tile = kernels.int8_tile_rows;
  if (begin == end)
    return;
  const int first = begin / tile * tile;
  static_assert(kMostChunkRows + kPanel <= kMostTaskRows);
  alignas(kLine) float products[kMostTaskRows * kPanel];
  Matrix unbiased = *done.matrix;
  unbiased.bias = nullptr;
  kernels.linear({&unbiased, done.panel, tiled, first, end - first, products, kPanel, false});
  for (int index = begin; index < end; index++) {
    const int row = (*rows)[index] - done.first_row;
    const Target target = done.targets ? done.targets[row] : Target{row, done.scale};
    float* out = done.out + target.row * done.out_stride;
    kernels.normalize(out, products + (index - first) * kPanel, nullptr, kPanel, 0, target.scale, true);
  }
}

Product into_scratch(Input& input, const PackedWeights* packed) {
  return {packed, packed ? Buffer::take(input.runtime.scratch, input.rows, packed->outputs) : Buffer{}};
}

void multiply(Input& input, std::initializer_list<Product> products) {
  const Kernels& kernels = input.runtime.kernels;
  Job jobs[4];
  require(products.size() <= std::size(jobs), "too many products at once");
  Sweeps sweeps[std::size(jobs)];
  int count = 0, panels = 0;
  for (const Product& product : products)
    panels += product.packed ? product.packed->panels() : 0;
  for (const Product& product : products)
    if (product.packed) {
      jobs[count] = Job(input, product, panels);
      sweeps[count] = {jobs[count].tasks / jobs[count].matrix.panels, jobs[count].matrix.panels};
      count++;
    }
  Adaptation::lower({&jobs[0].adaptation, &jobs[1].adaptation, &jobs[2].adaptation, &jobs[3].adaptation});
  input.runtime.pool.run_sweeps(sweeps, count, [&](int task, int) {
    const Job* job = jobs;
    for (; task >= job->tasks; job++)
      task -= job->tasks;
    job->run(kernels, task);
  });
}

GatedJob::GatedJob(Runtime runtime, const Activations& out, int chunks, int longest_chunk,
                   const tsllm_activation& activation)
    : tasks_per_chunk(out.blocks / input_group(out)), kernels_(runtime.kernels), activation_(activation) {
  if (input_group(out) == 1 || chunks * tasks_per_chunk >= runtime.pool.threads())
    return;
  const int pairs = chunks * tasks_per_chunk;
  shared_ = Buffer::take(runtime.scratch, 2 * pairs, longest_chunk * 2 * kBlock);
  finished_ = std::vector<std::atomic<int>>(pairs);
  tasks_per_chunk = out.blocks;
}

void GatedJob::run(int task, const GatedTask& t) {
  static_assert(kPanel == kBlock);
  alignas(kLine) float own[2][kMostChunkRows * 2 * kPanel];
  const bool is_shared = shared_.data;
  const int group = input_group(t.out), panels = is_shared ? 1 : group;
  const int first_panel = task % tasks_per_chunk * panels, block = first_panel / group * group;
  const size_t width = group * kBlock;
  float* gate = is_shared ? shared_[task / 2 * 2] : own[0];
  float* ups = !t.up.cells ? nullptr : is_shared ? shared_[task / 2 * 2 + 1] : own[1];
  const auto project = [&](const Matrix& matrix, const Adaptation* adaptation, float* out) {
    for (int panel = first_panel; panel < first_panel + panels; panel++) {
      float* to = out + (panel - block) * kPanel;
      const LinearTask linear = {&matrix, panel, t.input, t.first_input, t.rows, to, width, false};
      kernels_.linear(linear);
      t.remainders.add_to(kernels_, linear);
      if (adaptation)
        adaptation->add_to(linear);
    }
  };
  project(t.gate, t.adapted_gate, gate);
  if (ups)
    project(t.up, t.adapted_up, ups);
  if (is_shared && finished_[task / 2]++ == 0)
    return;
  kernels_.write_gated(t.out, t.first_output, t.rows, block, gate, ups, activation_);
  for (int index = 0; t.exact_out.data && index < int(t.remainders.rows->size()); index++)
    if (const int row = (*t.remainders.rows)[index] - t.first_input; row >= 0 && row < t.rows)
      for (int i = 0; i < group; i++) {
        const Activations one_block = {t.exact_out[index] + (block + i) * kBlock, 1, kFloats};
        const size_t at = row * width + i * kBlock;
        kernels_.write_gated(one_block, 0, 1, 0, gate + at, ups ? ups + at : nullptr, activation_);
      }
}

} // namespace tsllm
