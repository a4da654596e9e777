#pragma once

#include "model/blocks/block.h"

namespace tsllm {

// A list of blocks, and the streams between them.
class Model {
public:
  Model(Runtime, const tsllm_model_config&);

  void add(int kind, const void* block);
  void forward(const tsllm_step&);
  void run_blocks(const tsllm_step&, int first, int count, float* states);
  void read_stream(int index, int rows, float* out) const;
  const std::vector<tsllm_region>& state_regions() const { return context_.state_regions; }

private:
  void read(const tsllm_step&, size_t first_block, size_t end_block);
  void run(size_t first_block, size_t end_block);

  Context context_;
  Pages pages_;
  std::vector<std::unique_ptr<Block>> blocks_;
  bool keeps_wanted_ = false;
};

} // namespace tsllm
