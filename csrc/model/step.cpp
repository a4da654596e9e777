#include "model/step.h"

#include <algorithm>

namespace tsllm {

void Batch::read(const tsllm_step& step) {
  spans.clear();
  rows.clear();
  int stores = 0;
  for (int i = 0; i < step.num_spans; i++) {
    const tsllm_span& s = step.spans[i];
    const int first = size();
    require(s.tokens > 0 && s.tokens <= step.num_tokens - first, "a span reaches past the step's tokens");
    require(s.position >= 0 && s.position <= 1 << 30, "a position is out of range");
    require(s.logits >= 0 && s.logits <= s.tokens, "a span wants more logits than it has tokens");
    require(s.table >= 0 && s.table <= step.num_table_entries && s.table_size >= 0, "a span's tables are out of range");
    require(s.stores >= 0 && s.stores <= step.num_stores - stores, "a span reaches past the step's stores");
    const int num_tables = s.table_size ? (step.num_table_entries - s.table) / s.table_size : 0;
    spans.push_back({first, s.tokens, s.position, s.logits, step.tables + s.table, s.table_size, num_tables, s.state,
                     step.stores + stores, s.stores, s.adapter});
    stores += s.stores;
    for (int offset = 0, least = 0; offset < s.tokens; offset++) {
      const int at = s.position + offset;
      const tsllm_detail detail =
          step.details ? step.details[first + offset] : tsllm_detail{nullptr, {at, at, at}, at, 0};
      require(detail.horizon >= std::max(at, least) && detail.horizon < s.position + s.tokens,
              "a horizon is outside its span");
      least = detail.horizon;
      rows.push_back({step.tokens ? step.tokens[first + offset] : 0, at, i, detail});
    }
  }
  embedding_parts = step.embedding_parts;
  index_rows();
}

void Batch::index_rows() {
  horizons.clear();
  for (const Row& row : rows)
    horizons.push_back(row.detail.horizon);

  refined_rows.clear();
  for (const Span& span : spans)
    for (int end = 0; refines_ends && end < std::min(2, span.count); end++)
      refined_rows.push_back(span.first + end * (span.count - 1));

  std::vector<const Span*> adapted;
  for (const Span& span : spans)
    if (span.adapter)
      adapted.push_back(&span);
  std::stable_sort(adapted.begin(), adapted.end(),
                   [](const Span* a, const Span* b) { return a->adapter < b->adapter; });
  std::vector<AdapterTile>& tiles = adapter_tiles;
  tiles.clear();
  for (const Span* span : adapted)
    for (int row = span->first; row < span->first + span->count; row++) {
      if (tiles.empty() || tiles.back().adapter != span->adapter || tiles.back().count == kAdapterRows)
        tiles.push_back({span->adapter, 0, {}});
      tiles.back().rows[tiles.back().count++] = row;
    }
}

void Batch::keep_wanted() {
  int kept = 0;
  for (Span& span : spans) {
    const int skipped = span.count - span.logits;
    for (int offset = 0; offset < span.logits; offset++)
      rows[kept + offset] = rows[span.first + skipped + offset];
    span.first = kept;
    span.count = span.logits;
    span.position += skipped;
    kept += span.count;
  }
  rows.resize(kept);
  index_rows();
}

} // namespace tsllm
