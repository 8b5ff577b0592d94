// Does what the ROTATE epilogue does, as a kernel of its own. Grid: (blocks of heads, rows).
//
// It adds up the `splits` parts of the joined query, key and value heads, and the bias if there is
// one. If there are `gains`, which are [query, key][HEAD_SIZE], it normalises those heads first.
// LANES threads share a head, PAIRS pairs each.
#include "attention/cache.hip"
#include "common/reduce.hip"

#define PAIRS CEIL_DIV(HEAD_SIZE / 2, LANES)

KERNEL rotate(PARAMETERS) {
  hipgraph_release();
  u32 index = blockIdx.y, head = (blockIdx.x * THREADS + threadIdx.x) / LANES;
  Row row = rows[index];
  auto element = [&](int p) { return 2 * (p * LANES + threadIdx.x % LANES); };
  auto exists = [&](int p) { return head < HEADS + 2 * KV_HEADS && element(p) < HEAD_SIZE; };
  Pair x[PAIRS] = {}, turn[PAIRS] = {};
  UNROLL for (int p = 0; p < PAIRS; p++) {
    if (exists(p)) turn[p] = rope[index * ROPE_PAIRS + FIRST_PAIR + element(p) / 2];
    if (exists(p) && bias) x[p] = *(const Pair*)(bias + head * HEAD_SIZE + element(p));
  }
  hipgraph_wait();
  if (!row.length) return;
#pragma unroll 4
  for (u32 split = 0; split < splits; split++) {
    const float* from = sums + (u64)(split * gridDim.y + index) * JOINED_PITCH + head * HEAD_SIZE;
    UNROLL for (int p = 0; p < PAIRS; p++) {
      Pair part = exists(p) ? *(const Pair*)(from + element(p)) : Pair{};
      x[p] = {x[p].a + part.a, x[p].b + part.b};
    }
  }
  if (gains) {
    float square = 0;
    UNROLL for (int p = 0; p < PAIRS; p++) square += x[p].a * x[p].a + x[p].b * x[p].b;
    float scale = rsqrtf(lanes_sum<1, LANES>(square) * (1.f / HEAD_SIZE) + EPSILON);
    UNROLL for (int p = 0; p < PAIRS; p++) {
      if (!exists(p) || head >= HEADS + KV_HEADS) continue;
      Pair gain = *(const Pair*)(gains + (head < HEADS ? 0 : HEAD_SIZE) + element(p));
      x[p] = {x[p].a * scale * gain.a, x[p].b * scale * gain.b};
    }
  }
  UNROLL for (int p = 0; p < PAIRS; p++) {
    if (exists(p)) rotate_and_store(x[p], turn[p], head, element(p), index, row, queries, cache);
  }
}
