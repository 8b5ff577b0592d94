// Ends a round. Grid: one block a sequence, with a thread for each of its rows.
//
// A row's choice stands if the row before it chose this row's draft. Those that stand join the text,
// and move the sequence on. The others become NONE. A mask is for the first row, so only that stands.
#include "sampling/sequence.hip"

KERNEL accept(PARAMETERS) {
  __shared__ u32 yielded;
  hipgraph_release();
  Tile run = runs[blockIdx.x];
  if (!run.count) {
    hipgraph_wait();
    return;
  }
  u32 slot = requests[run.first].slot, row = threadIdx.x;
  Sequence sequence = sequences[slot];
  u32* next = text + (u64)slot * text_pitch + sequence.position + 1 + row;
  u32 draft = row + 1 < run.count ? *next : NONE;
  if (row == 0) yielded = sequence.is_masked ? 1 : run.count;
  __syncthreads();
  hipgraph_wait();

  u32 token = row < run.count ? choices[run.first + row].token : NONE;
  if (!forced_mean && token != draft) atomicMin(&yielded, row + 1);
  if (forced_mean && row == 0 && !sequence.is_masked) {
    // The next multiple of the mean.
    u64 rounds = CEIL_DIV((sequence.position + 1ull) * FORCED_UNIT, forced_mean);
    yielded = min((u32)(rounds * forced_mean / FORCED_UNIT) - sequence.position, run.count);
  }
  __syncthreads();

  if (row < yielded) {
    *next = token;
    if (has_penalties(sequence)) atomicAdd(counts + (u64)slot * VOCAB_PITCH + token, 1u);
  } else if (row < run.count) {
    choices[run.first + row].token = NONE;
  }
  if (row + 1 == yielded) advance(sequences[slot], sequence.position, yielded, token);
}
