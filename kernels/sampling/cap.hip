// Bends logits so that none passes CAP. Grid: (blocks of the vocabulary, rows).
#include "common/prelude.hip"

KERNEL cap(PARAMETERS) {
  hipgraph_release();
  u32 token = blockIdx.x * THREADS + threadIdx.x;
  hipgraph_wait();
  if (token >= VOCAB) return;
  float& logit = logits[(u64)blockIdx.y * VOCAB_PITCH + token];
  // An overflow stays one, to be reported.
  if (isfinite(logit)) logit = tanhf(logit * (1 / CAP)) * CAP;
}
