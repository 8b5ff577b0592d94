// The layout of the KV cache, and how a row's heads get there.
#pragma once
#include "common/numbers.hip"

// A layer's KV cache is [page][KV head][PAGE][key, value][HEAD_PITCH]. Returns the key's index.
INLINE u64 cache_index(u32 page, u32 offset, u32 kv_head) {
  return (((u64)page * KV_HEADS + kv_head) * PAGE + offset) * (2 * HEAD_PITCH);
}

// Where one of the joined heads begins in a row of their product. With IS_GATED, each query is followed
// by what gates its output.
INLINE u32 joined_column(u32 head) { return (head + IS_GATED * min(head, (u32)HEADS)) * HEAD_SIZE; }

// Rotates a pair of the joined [query, key, value] heads of row `index`, unless it is a value, and
// stores it: a query in [row][head][HEAD_PITCH], the others in the cache.
INLINE void rotate_and_store(Pair pair, Pair turn, u32 head, u32 element, u32 index, Row row, float* queries,
                             u16* cache) {
  if (head < HEADS + KV_HEADS) pair = {pair.a * turn.a - pair.b * turn.b, pair.b * turn.a + pair.a * turn.b};
  if (head < HEADS) {
    *(Pair*)(queries + (index * HEADS + head) * HEAD_PITCH + element) = pair;
  } else if (head < HEADS + 2 * KV_HEADS && row.length) {
    u64 key = cache_index(row.place / PAGE, row.place % PAGE, (head - HEADS) % KV_HEADS);
    Cached::store(cache + key + (head - HEADS) / KV_HEADS * HEAD_PITCH + element, pair);
  }
}
