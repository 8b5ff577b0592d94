// Bounds a context by its window, and joins the results of attention over several splits of it. Shared
// by attention.hip and flash.hip, whose grids have a split for each y and whose blocks serve
// BLOCK_HEADS heads.
//
// With SINKS, each head has one more score, whose value is zero. The first split takes it.
#pragma once
#include "attention/cache.hip"

#define PARTIAL_PITCH (HEAD_PITCH + 2)  // the sums, then their peak and total

// The first position that a row of this length attends to. A WINDOW of 0 is none. The page table
// holds nothing of use before that position's page.
INLINE u32 window_start(u32 length) { return WINDOW && length > WINDOW ? length - WINDOW : 0; }

INLINE const float* output_gates(const float* joined, u32 row, u32 head) {
  return joined + (u64)row * JOINED_PITCH + joined_column(head) + HEAD_SIZE;
}

// What element `i` of a row's output for a head is multiplied by.
INLINE float output_gate(const float* joined, u32 row, u32 head, u32 i) {
  return IS_GATED ? sigmoid(output_gates(joined, row, head)[i]) : 1;
}

// One element of a softmax-weighted sum: `sum` and `total` are relative to exp(peak).
struct Mix {
  float peak = LOWEST, total = 0, sum = 0;

  INLINE void add(float other_peak, float other_total, float other_sum) {
    float top = fmaxf(peak, other_peak), mine = __expf(peak - top), theirs = __expf(other_peak - top);
    peak = top;
    total = total * mine + other_total * theirs;
    sum = sum * mine + other_sum * theirs;
  }
};

// What the splits leave for the heads of one block.
struct Partials {
  float* first;

  INLINE float* sums(u32 h, u32 split) { return first + (h * gridDim.y + split) * PARTIAL_PITCH; }
  INLINE Pair& scale(u32 h, u32 split) { return *(Pair*)(sums(h, split) + HEAD_PITCH); }

  INLINE void merge(u32 splits, const float* joined, u32 row, u32 first_head, Input::Stored* output) {
    for (u32 item = threadIdx.x; item < BLOCK_HEADS * HEAD_SIZE; item += THREADS) {
      u32 h = item / HEAD_SIZE, i = item % HEAD_SIZE;
      float gate = output_gate(joined, row, first_head + h, i);
      Mix mix;
      // Loading a batch before using any of it pays the cache's latency once for the batch.
      constexpr int BATCH = 18;
      for (u32 start = 0; start < splits; start += BATCH) {
        Pair scales[BATCH];
        float parts[BATCH];
        UNROLL for (int s = 0; s < BATCH; s++) {
          u32 split = min(start + s, splits - 1);
          scales[s] = scale(h, split);
          parts[s] = sums(h, split)[i];
        }
        UNROLL for (int s = 0; s < BATCH; s++) {
          if (start + s < splits) mix.add(scales[s].a, scales[s].b, parts[s]);
        }
      }
      output[item] = Input::narrow(mix.sum / mix.total * gate);
    }
  }
};
