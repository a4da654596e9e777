#include "step.h"

namespace tsllm {

void StepRows::read(const tsllm_step& step, int kv_blocks) {
  sequences.clear();
  slots.clear();
  for (int i = 0; i < step.num_spans; i++) {
    const tsllm_span& span = step.spans[i];
    const int first = int(slots.size());
    require(span.tokens > 0 && span.tokens <= step.num_tokens - first, "a span reaches past the step's tokens");
    require(span.position >= 0 && span.position <= 1 << 30, "a position is out of range");
    require(span.table >= 0 && span.table <= step.num_table_entries &&
                ceil_div(span.position + span.tokens, kKvBlock) <= step.num_table_entries - span.table,
            "a span's block table is too short");
    const int32_t* table = step.tables + span.table;
    for (int position = span.position; position < span.position + span.tokens; position++)
      slots.push_back({position, table[position / kKvBlock]});
    sequences.push_back({first, span.tokens, span.position, table});
  }
  for (int i = 0; i < step.num_table_entries; i++)
    require(step.tables[i] >= 0 && step.tables[i] < kv_blocks, "a block id is outside the KV cache");
}

} // namespace tsllm
