// Which matrix a block of a product reads, and for which rows. Without EXPERTS there is one matrix, for
// all rows. With them, each expert's matrix follows the last, and a row has CHOSEN *choices*:
//
// - Gate and up read a row of the step, and store a choice's result times its weight.
// - Down (IS_DOWN) reads and stores choices. They lie as the splits of a product do, for the next
//   kernel to add up in order.
//
// With IS_SORTED, each y of the grid is a tile that route.hip has listed. Otherwise the step has one
// row, and every block chooses the experts for itself, which saves a kernel. Gate and up then have a
// y for each choice, and down JOINS the chosen matrices side by side, as one.
#pragma once
#include "common/prelude.hip"

// A product with experts can load weights before it waits, if a kernel since the router has waited before
// it let the next start. One that AWAITS_ROUTING does so, as does one that RELEASES_LATE.
INLINE void start_product() {
  if (AWAITS_ROUTING) hipgraph_wait();
  if (!RELEASES_LATE) hipgraph_release();
}

INLINE void await_inputs() {
  hipgraph_wait();
  if (RELEASES_LATE) hipgraph_release();
}

struct DenseWork {
  static constexpr u32 expert = 0, count = NONE;

  template <class... Routes> INLINE DenseWork(Routes...) { start_product(); }
  INLINE u32 input_row(u32 i) const { return i; }
  INLINE u32 output_row(u32 i) const { return i; }
  INLINE float weight(u32) const { return 1; }
};

#ifndef EXPERTS

#define IS_SORTED 0
#define JOINS 0
typedef DenseWork Work;

#else
#include "experts/choose.hip"

#define JOINS (IS_DOWN && !IS_SORTED && !IS_SHARED)

#if IS_SORTED

struct Work {
  u32 expert, count;
  const Member* members;

  template <class... Unused> INLINE Work(const ExpertTile* tiles, const Member* all, Unused...) {
    start_product();
    u64 bits = ((const FRESH u64*)tiles)[blockIdx.y];
    ExpertTile tile = __builtin_bit_cast(ExpertTile, bits);
    expert = tile.expert, count = tile.count, members = all + tile.first;
  }

  // Rows past the tile's last repeat it.
  INLINE Member member(u32 i) const {
    u64 bits = ((const FRESH u64*)members)[min(i, count - 1)];
    return __builtin_bit_cast(Member, bits);
  }

  INLINE u32 input_row(u32 i) const { return IS_DOWN ? member(i).choice : member(i).row; }
  INLINE u32 output_row(u32 i) const { return member(i).choice; }
  INLINE float weight(u32 i) const { return member(i).weight; }
};

#elif IS_SHARED

// There is nothing to choose, so it starts as a dense product does. Its weight is known after the wait.
#define WEIGHS_LATE !IS_DOWN

struct Work : DenseWork {
  const float* logit;

  INLINE Work(const ExpertTile*, const Member*, const float* logits, const float*, ExpertReads*) : logit(logits) {}
};

#else

struct Work {
  static constexpr u32 count = 1;
  u32 expert;
  const Route* routes;

  INLINE Work(const ExpertTile*, const Member*, const float* logits, const float* expert_scales, ExpertReads* reads) {
    __shared__ Route chosen[CHOSEN];
    start_product();
    if (threadIdx.x < WAVE) {
      Route route = choose([&](int i) { return ((const FRESH float*)logits)[held_expert(i)]; }, expert_scales);
      if (threadIdx.x < CHOSEN) chosen[threadIdx.x] = route;
    }
    __syncthreads();
    routes = chosen, expert = IS_DOWN ? 0 : chosen[blockIdx.y].expert;
    if (!IS_DOWN && blockIdx.x + blockIdx.y + threadIdx.x == 0) {
      atomicAdd(&reads->layers, 1ull), atomicAdd(&reads->experts, (u64)CHOSEN);
    }
  }

  INLINE u32 input_row(u32) const { return 0; }
  INLINE u32 output_row(u32) const { return IS_DOWN ? 0 : blockIdx.y; }
  INLINE float weight(u32) const { return routes[blockIdx.y].weight; }
};

#endif
#endif
