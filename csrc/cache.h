#pragma once

#include "attention.h"

namespace tsllm {

// Paged attention for a model whose other layers run elsewhere. See tsllm_cache_new.
class Cache {
public:
  Cache(Runtime, const tsllm_config&);

  void attend(const tsllm_step&, const tsllm_attention&);

private:
  Runtime runtime_;
  tsllm_config config_;
  Attention attention_;
  StepRows step_;
  std::vector<float> queries_; // scaled, with the heads side by side
};

} // namespace tsllm
