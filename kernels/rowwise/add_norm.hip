// Adds the `splits` parts of a product, and its bias if there is one, to the residual. Stores the
// RMSNorm of the result as the next product's input. Grid: one block a row.
//
// Before the product is added, it is normalised if POST_NORM, and multiplied by OUTPUT_SCALE.
#include "common/numbers.hip"
#include "common/reduce.hip"

#define IS_PLAIN (!POST_NORM && OUTPUT_SCALE == 1)
#define QUADS CEIL_DIV(HIDDEN_PITCH / 4, THREADS)

struct __attribute__((aligned(16))) Quad {
  float a, b, c, d;
  INLINE void add(Quad other) { a += other.a, b += other.b, c += other.c, d += other.d; }
  INLINE Quad times(float s, Quad other) { return {a * s * other.a, b * s * other.b, c * s * other.c, d * s * other.d}; }
  INLINE float square() { return a * a + b * b + c * c + d * d; }
};

KERNEL add_norm(PARAMETERS) {
  __shared__ float shared[THREADS / WAVE];
  hipgraph_release();
  auto column = [&](int q) { return 4 * (q * THREADS + threadIdx.x); };
  auto exists = [&](int q) { return HIDDEN_PITCH % (4 * THREADS) == 0 || column(q) < HIDDEN_PITCH; };
  auto load = [&](const float* from, int q) { return exists(q) ? *(const Quad*)(from + column(q)) : Quad{}; };
  bool live = rows[blockIdx.x].length;
  Quad x[QUADS], gains[QUADS], post_gains[QUADS], before[QUADS];
  UNROLL for (int q = 0; q < QUADS; q++) gains[q] = load(gain, q), x[q] = bias ? load(bias, q) : Quad{};
  UNROLL for (int q = 0; q < QUADS; q++) post_gains[q] = POST_NORM ? load(post_gain, q) : Quad{1, 1, 1, 1};
  hipgraph_wait();
  if (!live) return;
  residual += blockIdx.x * HIDDEN_PITCH, normed += blockIdx.x * HIDDEN_PITCH;
  UNROLL for (int q = 0; q < QUADS; q++) before[q] = load(residual, q);
  UNROLL for (int q = 0; IS_PLAIN && q < QUADS; q++) x[q].add(before[q]);
#pragma unroll 4
  for (u32 split = 0; split < splits; split++) {
    const float* part = sums + (u64)(split * gridDim.x + blockIdx.x) * HIDDEN_PITCH;
    UNROLL for (int q = 0; q < QUADS; q++) x[q].add(load(part, q));
  }
  auto scale_of_norm = [&] {
    float square = 0;
    UNROLL for (int q = 0; q < QUADS; q++) square += x[q].square();
    return norm_scale(block_reduce<false>(square, shared));
  };
  if (!IS_PLAIN) {
    float scale = POST_NORM ? scale_of_norm() * OUTPUT_SCALE : OUTPUT_SCALE;
    UNROLL for (int q = 0; q < QUADS; q++) x[q] = x[q].times(scale, post_gains[q]), x[q].add(before[q]);
  }
  float scale = scale_of_norm();
  UNROLL for (int q = 0; q < QUADS; q++) {
    if (!exists(q)) continue;
    *(Quad*)(residual + column(q)) = x[q];
    Quad y = x[q].times(scale, gains[q]);
    Input::store(normed + column(q), {y.a, y.b});
    Input::store(normed + column(q) + 2, {y.c, y.d});
  }
}
