// Lists each row's likeliest tokens, by the logits as the model gave them.
//
// Grid: one block a row. Reads the logits once, and one thread's share again for each token listed.
// It follows `pick`, whose choice ties a row's logits to its log-probabilities. A refused row has none.
#include "common/reduce.hip"

// The order is by falling logit, and then by rising token.
INLINE bool precedes(float logit, u32 token, float other_logit, u32 other_token) {
  return logit > other_logit || (logit == other_logit && token < other_token);
}

KERNEL top_logprobs(PARAMETERS) {
  __shared__ float shared[THREADS / WAVE];
  hipgraph_release();
  hipgraph_wait();
  u32 index = blockIdx.x;
  Row row = rows[index];
  if (!row.length) return;
  u32 wanted = sequences[row.slot].top_logprobs;
  logits += (u64)index * VOCAB_PITCH;
  Choice choice = choices[index];
  if (choice.token == NONE) return;
  float offset = choice.logprob - logits[choice.token];

  // The last token listed, and the first after it in this thread's share. VOCAB stands for none.
  float last_logit = -MINUS_INFINITY, logit;
  u32 last_token = 0, token;
  for (u32 rank = 0; rank < wanted; rank++) {
    if (rank == 0 || token == last_token) {
      logit = MINUS_INFINITY, token = VOCAB;
#pragma unroll 8
      for (u32 at = threadIdx.x; at < VOCAB; at += THREADS) {
        float value = logits[at];
        if (precedes(last_logit, last_token, value, at) && precedes(value, at, logit, token)) logit = value, token = at;
      }
    }
    last_logit = block_reduce<true>(logit, shared);
    // A token is exact as a float, since a vocabulary has at most 2^22.
    last_token = -block_reduce<true>(-(float)(logit == last_logit ? token : VOCAB), shared);
    if (threadIdx.x == 0) likeliest[index * MOST_LISTED + rank] = {last_token, last_logit + offset};
  }
}
