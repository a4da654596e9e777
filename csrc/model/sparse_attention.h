// Attention to the groups of keys that an indexer has chosen.
#pragma once

#include <algorithm>

#include "model/kv_cache.h"

namespace tsllm {

// A token sees its chosen groups of consecutive keys, and those of its own group if that is unfinished.
struct Selection {
  int group_size, top_groups;
  const int* groups; // [rows][top_groups], in order; not for the rows that see all their keys

  // How many of the span's first rows have no more complete groups than they may choose.
  int dense_rows(const Span& span) const {
    return std::clamp((top_groups + 1) * group_size - 1 - span.position, 0, span.count);
  }
};

// As KvCache::attend, for attention that is otherwise plain.
void attend_sparsely(KvCache&, const Batch&, const Scoring&, const Selection&, Buffer queries, Buffer out);

} // namespace tsllm
