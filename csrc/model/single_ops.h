// One operation at a time, for a model whose other layers run elsewhere. tsllm.h gives the contracts.
#pragma once

#include "model/kv_cache.h"
#include "weights/packed_weights.h"

namespace tsllm {

void read_rows(const PackedWeights&, const int64_t* rows, int count, float* out);
void multiply_groups(const PackedWeights&, int first_matrix, int matrices, const int64_t* counts, int rows,
                     const float* x, float* out);
void activate(Runtime, const tsllm_activation&, float* x, int64_t size);
void cache_and_attend(KvCache&, const tsllm_step&, const tsllm_attend_call&);

} // namespace tsllm
