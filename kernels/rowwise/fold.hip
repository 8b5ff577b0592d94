// Adds the other `splits` of a product to its first, so that only that crosses to the other ranks.
// Grid: one block a row.
#include "common/prelude.hip"

KERNEL fold(PARAMETERS) {
  hipgraph_release();
  hipgraph_wait();
  float* row = sums + blockIdx.x * HIDDEN_PITCH;
  for (u32 i = threadIdx.x; i < HIDDEN_PITCH; i += THREADS) {
    float sum = 0;
#pragma unroll 4
    for (u32 split = 0; split < splits; split++) sum += row[(u64)split * gridDim.x * HIDDEN_PITCH + i];
    row[i] = sum;
  }
}
