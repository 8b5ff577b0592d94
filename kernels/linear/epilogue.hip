// What follows a product, shared by gemv.hip, gemm.hip and packed_product.hip. A product has OUTPUTS
// weight rows of COLUMNS elements, and a block makes TILE outputs for every row of the step, in
// adjacent pairs.
//
// RMSNorm takes no kernel. Whoever writes the residual also writes it times the next norm's gain,
// as the next product's input, and each block's sum of squares. That product adds up the PARTS
// sums and scales its result. PARTS is 0 in a product with no norm, and after `add_norm`.
//
// TARGETS are the parameters that depend on which of these is defined:
//   PLAIN     stores f32
//   ADD       adds to f32
//   ROTATE    applies rope, stores queries, and appends keys and values to the cache
//   GATE      takes pairs of gate and up, and stores glu(gate, up)
//   RESIDUAL  multiplies by OUTPUT_SCALE, and adds to the residual
//
// experts/work.hip says what the grid's y is in a product with experts.
#pragma once
#include "common/numbers.hip"
#include "common/reduce.hip"
#include "experts/work.hip"
#ifdef ROTATE
#include "attention/cache.hip"
#endif

// Those of one matrix.
#if JOINS
#define OWN_COLUMNS (COLUMNS / CHOSEN)
#else
#define OWN_COLUMNS COLUMNS
#endif

// Starts a block, and ends it if its tile has no rows.
#define FIND_WORK(work)                                    \
  Work work(tiles, members, logits, expert_scales, reads); \
  if (!work.count) {                                       \
    hipgraph_wait();                                       \
    return;                                                \
  }

// The load is clamped and not skipped: on AMD, a branch around it waits for every load before it.
INLINE float element_or_zero(const float* values, u32 i, u32 len) {
  float value = values[min(i, len - 1)];
  return i < len ? value : 0;
}

// The work for outputs `n` and `n + 1` of the block's row `i`, in stages so that loads can start early.
struct Epilogue {
  u32 index, n;
  Pair offset, factor, before;
  Row row;
  float weight;
  const FRESH float* logit;

  // Reads only what may be read before the wait.
  INLINE void prepare(const Work& work, u32 i, u32 n_, const float* bias, const Row* rows, TARGETS) {
    index = work.output_row(i), n = n_, weight = work.weight(i), offset = {};
    auto add_bias = [&](u32 expert, float times) {
      Pair its = *(const Pair*)(bias + expert * OUTPUTS + n);
      offset = {offset.a + its.a * times, offset.b + its.b * times};
    };
#if JOINS
    UNROLL for (int k = 0; BIAS && k < CHOSEN; k++) add_bias(work.routes[k].expert, work.routes[k].weight);
#elif defined(GATE)
    if (BIAS) add_bias(work.expert, 1);
#else
    if (BIAS) add_bias(work.expert, weight);
#endif
#if WEIGHS_LATE
    logit = work.logit;
#elif defined(ROTATE)
    row = rows[index];
    factor = rope[index * ROPE_PAIRS + FIRST_PAIR + n % HEAD_SIZE / 2];
#elif defined(RESIDUAL)
    factor = *(const Pair*)(gain + n);
    factor = {factor.a / HEADROOM, factor.b / HEADROOM};
#endif
  }

  INLINE void load(TARGETS) {
#if WEIGHS_LATE
    weight = sigmoid(*logit);
#elif defined(RESIDUAL)
    before = *(const Pair*)(residual + index * OUTPUTS + n);
#elif defined(ADD)
    before = *(const Pair*)(output + index * OUTPUTS + n);
#endif
  }

  // Whole waves call this, with a tile's pairs in adjacent lanes.
  INLINE void store(Pair sum, float scale, bool active, TARGETS) {
    if (PARTS) scale *= HEADROOM;
    Pair y = {sum.a * scale + offset.a, sum.b * scale + offset.b};
#ifdef PLAIN
    if (active) *(Pair*)(output + (u64)index * OUTPUTS + n) = y;
#elif defined(ADD)
    if (active) *(Pair*)(output + index * OUTPUTS + n) = {before.a + y.a, before.b + y.b};
#elif defined(ROTATE)
    if (active) rotate_and_store(y, factor, n / HEAD_SIZE, n % HEAD_SIZE, index, row, queries, cache);
#elif defined(GATE)
    if (active) output[index * (OUTPUTS / 2) + n / 2] = Input::narrow(glu(y.a, y.b) * weight);
#else
    y = {y.a * OUTPUT_SCALE + before.a, y.b * OUTPUT_SCALE + before.b};
    float square = lanes_sum<1, TILE / 2>(y.a * y.a + y.b * y.b);
    if (!active) return;
    *(Pair*)(residual + index * OUTPUTS + n) = y;
    Input::store(next_input + index * OUTPUTS + n, {y.a * factor.a, y.b * factor.b});
    if (n % TILE == 0) next_squares[index * (OUTPUTS / TILE) + n / TILE] = square;
#endif
  }
};
