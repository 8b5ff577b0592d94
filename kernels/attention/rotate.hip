// attention/head.hip as a kernel of its own. Grid: (blocks of heads, rows). LANES threads share a head.
#include "attention/head.hip"

KERNEL rotate(PARAMETERS) {
  hipgraph_release();
  Row row = rows[blockIdx.y];
  Head<LANES> head(blockIdx.y, (blockIdx.x * THREADS + threadIdx.x) / LANES, bias, gains, rope);
  hipgraph_wait();
  if (row.length) head.store(blockIdx.y, gridDim.y, row, sums, splits, gains, queries, cache);
}
