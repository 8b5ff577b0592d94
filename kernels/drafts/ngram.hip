// Drafts from a sequence's own text. Grid: one block a sequence.
//
// It finds where the last tokens came before, and repeats what followed there. The longest match
// wins, up to LONGEST tokens, and then the latest. A match that is near the end repeats as a loop.
#include "common/prelude.hip"

KERNEL ngram(PARAMETERS) {
  __shared__ u32 last[LONGEST], best_length, best_end;
  Tile run = runs[blockIdx.x];
  if (!run.count) return;
  u32 slot = requests[run.first].slot, position = sequences[slot].position;
  text += (u64)slot * text_pitch;
  if (threadIdx.x < LONGEST) last[threadIdx.x] = threadIdx.x <= position ? text[position - threadIdx.x] : NONE;
  if (threadIdx.x == 0) best_length = best_end = 0;
  __syncthreads();

  u32 my_length = 0, my_end = 0;
  for (u32 end = threadIdx.x; end < position; end += THREADS) {
    u32 length = 0;
    while (length < LONGEST && length <= end && text[end - length] == last[length]) length++;
    if (length >= my_length) my_length = length, my_end = end;
  }
  if (my_length) atomicMax(&best_length, my_length);
  __syncthreads();
  if (my_length && my_length == best_length) atomicMax(&best_end, my_end);
  __syncthreads();

  u32 period = best_length ? position - best_end : 1;
  if (threadIdx.x + 1 < run.count) text[position + 1 + threadIdx.x] = text[position + 1 - period + threadIdx.x % period];
}
