// Bounds a context by its window, and joins the results of attention over several splits of it. Shared
// by attention.hip and flash.hip, whose grids have a split for each y and a row for each z, and whose
// blocks serve BLOCK_HEADS heads.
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

// A block's row, and which of that row's `count` splits it has. In a step of up to SHARING_ROWS rows,
// the live rows share out the blocks of the pad rows.
struct Split {
  u32 row = blockIdx.z, index = blockIdx.y, count = gridDim.y;

  INLINE Split(const Row* rows) {
    if (!MERGES || !SHARING_ROWS) return;
    u32 live = 1, block = row * count + index;
    UNROLL for (u32 r = 1; r < SHARING_ROWS; r++) live += r < gridDim.z && rows[r].length;
    count = count * gridDim.z / live;
    // Any blocks that are left over go to a pad row.
    row = block / count, index = block % count;
  }
};

// Ends a block that has no work, which makes room for others. The kernel must not end before the one ahead
// has, so some wait.
INLINE void leave() {
  if (blockIdx.y + blockIdx.z == 0) hipgraph_wait();
}

// What the splits leave for the heads of one block.
struct Partials {
  float* first;
  u32 count;

  INLINE Partials(float* all, u32 row, u32 first_head, u32 count)
      : first(all + (row * HEADS + first_head) * count * PARTIAL_PITCH), count(count) {}
  INLINE float* sums(u32 h, u32 split) { return first + (h * count + split) * PARTIAL_PITCH; }
  INLINE Pair& scale(u32 h, u32 split) { return *(Pair*)(sums(h, split) + HEAD_PITCH); }

  // Loading a batch of splits, for WIDTH elements, before using any pays the cache's latency once for all.
  INLINE void merge(u32 splits, const float* joined, u32 row, u32 first_head, Input::Stored* output) {
    constexpr int ITEMS = BLOCK_HEADS * HEAD_SIZE;
    constexpr int WIDTH = ITEMS > 2 * THREADS && HEAD_SIZE % 4 == 0 ? 4 : ITEMS > THREADS ? 2 : 1;
    constexpr int BATCH = WIDTH == 1 ? 18 : 9;
    for (u32 item = WIDTH * threadIdx.x; item < ITEMS; item += WIDTH * THREADS) {
      u32 h = item / HEAD_SIZE, i = item % HEAD_SIZE;
      float gates[WIDTH];
      UNROLL for (int w = 0; w < WIDTH; w++) gates[w] = output_gate(joined, row, first_head + h, i + w);
      Mix mixes[WIDTH];
      for (u32 start = 0; start < splits; start += BATCH) {
        Pair scales[BATCH];
        float parts[BATCH][WIDTH];
        UNROLL for (int s = 0; s < BATCH; s++) {
          u32 split = min(start + s, splits - 1);
          scales[s] = scale(h, split);
          UNROLL for (int w = 0; w < WIDTH; w++) parts[s][w] = sums(h, split)[i + w];
        }
        UNROLL for (int s = 0; s < BATCH; s++)
        UNROLL for (int w = 0; w < WIDTH; w++) {
          if (start + s < splits) mixes[w].add(scales[s].a, scales[s].b, parts[s][w]);
        }
      }
      UNROLL for (int w = 0; w < WIDTH; w++) output[item + w] = Input::narrow(mixes[w].sum / mixes[w].total * gates[w]);
    }
  }
};
