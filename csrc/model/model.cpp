#include "model/model.h"

namespace tsllm {
namespace {

// Checks the configuration, and returns the bytes of the streams and the ropes' tables.
size_t buffer_bytes(const tsllm_model_config& c) {
  for (const int size : {c.hidden, c.vocab, c.outputs, c.max_rows})
    require(size > 0 && size <= 1 << 24, "a model's sizes must be between 1 and 2^24");
  require(c.state_slots >= 0 && c.num_ropes >= 0, "a count cannot be negative");
  size_t bytes = TSLLM_STREAMS * Pages::piece_bytes(c.max_rows * Buffer::stride_for(c.hidden) * sizeof(float));
  for (int i = 0; i < c.num_ropes; i++) {
    const int pairs = c.ropes[i].frequencies.size;
    require(pairs > 0 && pairs <= c.ropes[i].distance && c.ropes[i].distance <= 1 << 14, "a rope's pairs overlap");
    const auto [axes, size] = c.ropes[i].axes;
    const auto is_axis = [](float axis) { return axis == 0 || axis == 1 || axis == 2; };
    require(!axes || (size == pairs && std::all_of(axes, axes + size, is_axis)), "each frequency has one of 3 axes");
    bytes += Pages::piece_bytes(size_t(c.max_rows) * 2 * pairs * sizeof(float));
  }
  return bytes;
}

std::unique_ptr<Block> make_block(Context& context, int kind, const void* block) {
  switch (kind) {
  case TSLLM_EMBED: return make_block(context, *(const tsllm_embed*)block);
  case TSLLM_ADD: return make_block(context, *(const tsllm_wiring*)block);
  case TSLLM_ATTENTION: return make_block(context, *(const tsllm_attention*)block);
  case TSLLM_LATENT_ATTENTION: return make_block(context, *(const tsllm_latent_attention*)block);
  case TSLLM_MLP: return make_block(context, *(const tsllm_mlp*)block);
  case TSLLM_EXPERTS: return make_block(context, *(const tsllm_experts*)block);
  case TSLLM_SHORT_CONV: return make_block(context, *(const tsllm_short_conv*)block);
  case TSLLM_DELTA_RULE: return make_block(context, *(const tsllm_delta_rule*)block);
  case TSLLM_MAMBA2: return make_block(context, *(const tsllm_mamba2*)block);
  case TSLLM_LAYER_INPUT: return make_block(context, *(const tsllm_layer_input*)block);
  case TSLLM_KEEP_WANTED: return make_block(context, *(const tsllm_keep_wanted*)block);
  case TSLLM_HEAD: return make_block(context, *(const tsllm_head*)block);
  case TSLLM_LAYER_NORM: return make_block(context, *(const tsllm_layer_norm*)block);
  case TSLLM_ADD_GIVEN: return make_block(context, *(const tsllm_add_given*)block);
  case TSLLM_EXPAND_STREAMS: return make_block(context, *(const tsllm_expand_streams*)block);
  case TSLLM_HYPER_CONNECTION: return make_block(context, *(const tsllm_hyper_connection*)block);
  case TSLLM_INJECT_STREAMS: return make_block(context, *(const tsllm_inject_streams*)block);
  case TSLLM_NGRAM_EMBEDDING: return make_block(context, *(const tsllm_ngram_embedding*)block);
  }
  throw std::invalid_argument("no such kind of block");
}

} // namespace

Model::Model(Runtime runtime, const tsllm_model_config& c)
    : context_{runtime, c.hidden, c.vocab, c.outputs, c.max_rows, c.state_slots}, pages_(buffer_bytes(c)) {
  context_.batch.refines_ends = c.refines_ends;
  const auto take = [&](size_t stride) { return Buffer{pages_.take<float>(c.max_rows * stride), stride}; };
  for (Buffer& stream : context_.streams)
    stream = take(Buffer::stride_for(c.hidden));
  for (const tsllm_rope* rope = c.ropes; rope < c.ropes + c.num_ropes; rope++) {
    const auto [frequencies, pairs] = rope->frequencies;
    const float* axes = rope->axes.data;
    context_.ropes.push_back({{frequencies, frequencies + pairs},
                              {axes, axes ? axes + pairs : axes},
                              rope->distance,
                              rope->scale,
                              take(2 * pairs)});
  }
}

void Model::add(int kind, const void* description) {
  const size_t regions = context_.state_regions.size();
  try {
    std::unique_ptr<Block> block = make_block(context_, kind, description);
    require(!(keeps_wanted_ && block->remembers()), "a block that remembers needs the tokens that have been dropped");
    require(keeps_wanted_ || kind != TSLLM_HEAD, "the head comes after the unwanted tokens are dropped");
    blocks_.push_back(std::move(block));
  } catch (...) {
    context_.state_regions.resize(regions); // a refused block's states are gone
    throw;
  }
  keeps_wanted_ |= kind == TSLLM_KEEP_WANTED;
}

// Every number that becomes an address is checked before anything is written.
void Model::read(const tsllm_step& step, size_t first_block, size_t end_block) {
  require(step.num_tokens <= context_.max_rows, "the step has more tokens than the model was made for");
  Batch& batch = context_.batch;
  batch.read(step);
  int logit_rows = 0;
  for (const Span& span : batch.spans)
    logit_rows += span.logits;
  require(logit_rows <= step.max_logit_rows, "the step wants more logits than there is room for");
  for (const Row& row : batch.rows)
    require(row.token >= 0 && row.token < context_.vocab, "a token id is outside the vocabulary");
  for (size_t i = first_block; i < end_block; i++)
    blocks_[i]->check();
}

void Model::run(size_t first_block, size_t end_block) {
  context_.fill_ropes();
  for (size_t i = first_block; i < end_block && context_.batch.size(); i++) {
    context_.runtime.scratch.reset();
    blocks_[i]->run();
  }
}

void Model::forward(const tsllm_step& step) {
  read(step, 0, blocks_.size());
  context_.logits = {step.logits, size_t(round_up(context_.outputs, kPanel))};
  run(0, blocks_.size());
}

void Model::run_blocks(const tsllm_step& step, int first, int count, float* states) {
  require(!keeps_wanted_, "a model that drops tokens runs only as a whole");
  require(first >= 0 && count >= 0 && size_t(first) + count <= blocks_.size(), "no such blocks");
  read(step, first, first + count);
  const Buffer stream = context_.streams[0], given = {states, size_t(context_.hidden)};
  const auto copy = [&](Buffer from, Buffer to) {
    for_each_row(context_.runtime.pool, context_.batch.size(),
                 [&](int row) { std::copy_n(from[row], context_.hidden, to[row]); });
  };
  copy(given, stream);
  run(first, first + count);
  copy(stream, given);
}

void Model::read_stream(int index, int rows, float* out) const {
  require(rows >= 0 && rows <= context_.max_rows, "a stream has fewer rows");
  const auto [hyper, count] = context_.hyper;
  const bool is_hyper = index >= TSLLM_STREAMS && index - TSLLM_STREAMS < count;
  const Buffer stream =
      is_hyper ? Buffer{hyper.data + (index - TSLLM_STREAMS) * context_.hidden, hyper.stride} : context_.stream(index);
  for (int row = 0; row < rows; row++)
    std::copy_n(stream[row], context_.hidden, out + size_t(row) * context_.hidden);
}

} // namespace tsllm
