// Adds the `splits` parts of a product, and its bias if there is one, to the residual. Stores the
// RMSNorm of the result as the next product's input. Grid: one block a row.
#include "common/numbers.hip"
#include "common/reduce.hip"

#define QUADS CEIL_DIV(HIDDEN_PITCH / 4, THREADS)

struct __attribute__((aligned(16))) Quad {
  float a, b, c, d;
  INLINE void add(Quad other) { a += other.a, b += other.b, c += other.c, d += other.d; }
  INLINE float square() { return a * a + b * b + c * c + d * d; }
};

KERNEL add_norm(PARAMETERS) {
  __shared__ float shared[THREADS / WAVE];
  hipgraph_release();
  auto column = [&](int q) { return 4 * (q * THREADS + threadIdx.x); };
  auto exists = [&](int q) { return HIDDEN_PITCH % (4 * THREADS) == 0 || column(q) < HIDDEN_PITCH; };
  auto load = [&](const float* from, int q) { return exists(q) ? *(const Quad*)(from + column(q)) : Quad{}; };
  bool live = rows[blockIdx.x].length;
  Quad x[QUADS], gains[QUADS];
  UNROLL for (int q = 0; q < QUADS; q++) gains[q] = load(gain, q), x[q] = bias ? load(bias, q) : Quad{};
  hipgraph_wait();
  if (!live) return;
  residual += blockIdx.x * HIDDEN_PITCH, normed += blockIdx.x * HIDDEN_PITCH;
  UNROLL for (int q = 0; q < QUADS; q++) x[q].add(load(residual, q));
#pragma unroll 4
  for (u32 split = 0; split < splits; split++) {
    const float* part = sums + (u64)(split * gridDim.x + blockIdx.x) * HIDDEN_PITCH;
    UNROLL for (int q = 0; q < QUADS; q++) x[q].add(load(part, q));
  }
  float square = 0;
  UNROLL for (int q = 0; q < QUADS; q++) square += x[q].square();
  float scale = norm_scale(block_reduce<false>(square, shared));
  UNROLL for (int q = 0; q < QUADS; q++) {
    if (!exists(q)) continue;
    *(Quad*)(residual + column(q)) = x[q];
    Input::store(normed + column(q), {x[q].a * scale * gains[q].a, x[q].b * scale * gains[q].b});
    Input::store(normed + column(q) + 2, {x[q].c * scale * gains[q].c, x[q].d * scale * gains[q].d});
  }
}
