// Does for one of a row's joined query, key and value heads what the ROTATE epilogue does.
//
// It adds up the `splits` parts of the product, and the bias if there is one. If there are `gains`,
// which are [query, key][HEAD_SIZE], it normalises those heads first, and with NORMS_VALUES the values
// too, with no gain.
#pragma once
#include "attention/cache.hip"
#include "common/reduce.hip"

// TEAM threads of a wave share the head. One past the last head does nothing.
template <int TEAM> struct Head {
  static constexpr int PAIRS = CEIL_DIV(HEAD_SIZE / 2, TEAM);
  u32 head;
  Pair x[PAIRS] = {}, turn[PAIRS] = {}, gain[PAIRS];

  INLINE u32 element(int p) { return 2 * (p * TEAM + threadIdx.x % TEAM); }
  INLINE bool exists(int p) { return head < HEADS + 2 * KV_HEADS && element(p) < HEAD_SIZE; }

  // Reads only what may be read before the wait.
  INLINE Head(u32 index, u32 head, const float* bias, const float* gains, const Pair* rope) : head(head) {
    UNROLL for (int p = 0; p < PAIRS; p++) {
      gain[p] = {1, 1};
      if (!exists(p)) continue;
      turn[p] = rope[index * ROPE_PAIRS + FIRST_PAIR + element(p) / 2];
      if (bias) x[p] = *(const Pair*)(bias + joined_column(head) + element(p));
      if (gains && head < HEADS + KV_HEADS) gain[p] = *(const Pair*)(gains + (head >= HEADS) * HEAD_SIZE + element(p));
    }
  }

  // The step has `count` rows.
  INLINE void store(u32 index, u32 count, Row row, const float* sums, u32 splits, bool norms, float* queries,
                    u16* cache) {
#pragma unroll 4
    for (u32 split = 0; split < splits; split++) {
      const float* from = sums + (u64)(split * count + index) * JOINED_PITCH + joined_column(head);
      UNROLL for (int p = 0; p < PAIRS; p++) {
        Pair part = exists(p) ? *(const Pair*)(from + element(p)) : Pair{};
        x[p] = {x[p].a + part.a, x[p].b + part.b};
      }
    }
    float square = 0, scale = 1;
    if (norms) {
      UNROLL for (int p = 0; p < PAIRS; p++) square += x[p].a * x[p].a + x[p].b * x[p].b;
      square = lanes_sum<1, TEAM>(square);
      if (NORMS_VALUES || head < HEADS + KV_HEADS) scale = rsqrtf(square * (1.f / HEAD_SIZE) + EPSILON);
    }
    UNROLL for (int p = 0; p < PAIRS; p++) {
      Pair normed = {x[p].a * scale * gain[p].a, x[p].b * scale * gain[p].b};
      if (exists(p)) rotate_and_store(normed, turn[p], head, element(p), index, row, queries, cache);
    }
  }
};
