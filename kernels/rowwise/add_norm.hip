// Adds the `splits` parts of a product, and its bias if there is one, to the residual. Stores the
// RMSNorm of the result as the next product's input, once for each of NORMS gains. Grid: one block a row.
//
// Before the product is added:
// - With BESIDE, it and a second product are each normalised, and then summed.
// - With POST_NORM, it is normalised.
// - It is multiplied by OUTPUT_SCALE.
// After that the residual is multiplied by `residual_scale`, if there is one.
#include "common/numbers.hip"
#include "common/reduce.hip"

#define IS_PLAIN (!POST_NORM && !BESIDE && OUTPUT_SCALE == 1)
#define QUADS CEIL_DIV(HIDDEN_PITCH / 4, THREADS)

KERNEL add_norm(PARAMETERS) {
  __shared__ float shared[THREADS / WAVE];
  hipgraph_release();
  auto column = [&](int q) { return 4 * (q * THREADS + threadIdx.x); };
  auto exists = [&](int q) { return HIDDEN_PITCH % (4 * THREADS) == 0 || column(q) < HIDDEN_PITCH; };
  auto load = [&](const float* from, int q) { return exists(q) ? *(const Quad*)(from + column(q)) : Quad{}; };
  bool live = rows[blockIdx.x].length;
  Quad x[QUADS], other[QUADS] = {}, before[QUADS], gains[NORMS][QUADS], post_gains[QUADS], pair_gains[2][QUADS];
  UNROLL for (int q = 0; q < QUADS; q++) {
    UNROLL for (int n = 0; n < NORMS; n++) gains[n][q] = load(gain + n * HIDDEN_PITCH, q);
    UNROLL for (int n = 0; BESIDE && n < 2; n++) pair_gains[n][q] = load(beside_gains + n * HIDDEN_PITCH, q);
    post_gains[q] = POST_NORM ? load(post_gain, q) : Quad{1, 1, 1, 1};
    x[q] = bias ? load(bias, q) : Quad{};
  }
  float kept = residual_scale ? *residual_scale : 1;
  hipgraph_wait();
  if (!live) return;
  residual += blockIdx.x * HIDDEN_PITCH, normed += blockIdx.x * HIDDEN_PITCH;
  UNROLL for (int q = 0; q < QUADS; q++) before[q] = load(residual, q);
  UNROLL for (int q = 0; IS_PLAIN && q < QUADS; q++) x[q].add(before[q]);
  auto add_splits = [&](Quad* to, const float* from, u32 count) {
#pragma unroll 4
    for (u32 split = 0; split < count; split++) {
      const float* part = from + (u64)(split * gridDim.x + blockIdx.x) * HIDDEN_PITCH;
      UNROLL for (int q = 0; q < QUADS; q++) to[q].add(load(part, q));
    }
  };
  auto scale_of_norm = [&](Quad* of) {
    float square = 0;
    UNROLL for (int q = 0; q < QUADS; q++) square += of[q].dot(of[q]);
    return norm_scale(block_reduce<false>(square, shared));
  };
  add_splits(x, sums, splits);
  if (BESIDE) {
    add_splits(other, beside_sums, beside_splits);
    float theirs = scale_of_norm(other), ours = scale_of_norm(x);
    UNROLL for (int q = 0; q < QUADS; q++) {
      x[q] = x[q].times(ours, pair_gains[1][q]), x[q].add(other[q].times(theirs, pair_gains[0][q]));
    }
  }
  if (!IS_PLAIN) {
    float scale = POST_NORM ? scale_of_norm(x) * OUTPUT_SCALE : OUTPUT_SCALE;
    UNROLL for (int q = 0; q < QUADS; q++) x[q] = x[q].times(scale, post_gains[q]), x[q].add(before[q]);
  }
  UNROLL for (int q = 0; q < QUADS; q++) x[q] = x[q].times(kept);
  float scale = scale_of_norm(x);
  UNROLL for (int q = 0; q < QUADS; q++) {
    if (!exists(q)) continue;
    *(Quad*)(residual + column(q)) = x[q];
    UNROLL for (int n = 0; n < NORMS; n++) {
      Quad y = x[q].times(scale, gains[n][q]);
      Input::Stored* to = normed + n * gridDim.x * HIDDEN_PITCH + column(q);
      Input::store(to, {y.a, y.b}), Input::store(to + 2, {y.c, y.d});
    }
  }
}
