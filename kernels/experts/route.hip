// Sorts the choices of a step's `count` rows by expert, into tiles of up to `tile_rows` members.
// Grid: a wave for each row. The router's logits are the sum of `splits` parts and the bias.
//
// An expert has room for `count` members. Their order depends on timing, but no result does: a row's
// sums are the same wherever it is in a tile. The last block to end lists the tiles.
#include "experts/choose.hip"

KERNEL route(PARAMETERS) {
  __shared__ u32 tiles_of[EXPERTS];
  hipgraph_release();
  u32 index = (blockIdx.x * THREADS + threadIdx.x) / WAVE, k = threadIdx.x % WAVE;
  bool live = index < count && rows[index].length;
  hipgraph_wait();
  if (live) {
#if ENDS_IN_ORDER
    // With a loop for each expert, each would wait for the one before.
    float logits[HELD] = {};
    UNROLL for (int i = 0; bias && i < HELD; i++) logits[i] = bias[held_expert(i)];
    for (u32 split = 0; split < splits; split++) {
      const float* part = sums + (split * count + index) * pitch + first_logit;
      UNROLL for (int i = 0; i < HELD; i++) logits[i] += part[held_expert(i)];
    }
    auto logit = [&](int i) { return logits[i]; };
#else
    auto logit = [&](int i) {
      u32 expert = held_expert(i);
      float sum = bias ? bias[expert] : 0;
#pragma unroll 8
      for (u32 split = 0; split < splits; split++) sum += sums[(split * count + index) * pitch + first_logit + expert];
      return sum;
    };
#endif
    Route route = choose(logit, expert_scales);
    if (k < CHOSEN) {
      u32 place = atomicAdd(counts + route.expert, 1u);
      members[route.expert * count + place] = {(u16)index, (u16)(k * count + index), route.weight};
    }
  }
  if (!arrives_last(counts + EXPERTS, gridDim.x)) return;

  constexpr int TURNS = CEIL_DIV(EXPERTS, THREADS);
  u32 sizes[TURNS];
  UNROLL for (int turn = 0; turn < TURNS; turn++) {
    u32 expert = turn * THREADS + threadIdx.x;
    sizes[turn] = expert < EXPERTS ? atomicExch(counts + expert, 0u) : 0;
    if (expert < EXPERTS) tiles_of[expert] = CEIL_DIV(sizes[turn], tile_rows);
  }
  __syncthreads();
  u32 all = 0, used = 0, next[TURNS] = {};
#pragma unroll 16
  for (u32 expert = 0; expert < EXPERTS; expert++) {
    all += tiles_of[expert], used += tiles_of[expert] > 0;
    UNROLL for (int turn = 0; turn < TURNS; turn++) {
      next[turn] += expert < turn * THREADS + threadIdx.x ? tiles_of[expert] : 0;
    }
  }
  UNROLL for (int turn = 0; turn < TURNS; turn++) {
    u32 expert = turn * THREADS + threadIdx.x;
    for (u32 first = 0; first < sizes[turn]; first += tile_rows) {
      tiles[next[turn]++] = {(u16)expert, (u16)min(sizes[turn] - first, tile_rows), expert * count + first};
    }
  }
  for (u32 tile = all + threadIdx.x; tile < most_tiles; tile += THREADS) tiles[tile] = {};
  if (reads && threadIdx.x == 0) reads->layers++, reads->experts += used;
}
