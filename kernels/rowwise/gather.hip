// Copies the rows whose logits are wanted out of a prefill step, after its last attention, so that
// the rest is done for those alone. Grid: one block for each entry of `sampled`; NONE is a pad row.
#include "common/numbers.hip"

KERNEL gather(PARAMETERS) {
  u32 index = blockIdx.x, from = sampled[index];
  if (threadIdx.x == 0) rows[index] = from == NONE ? Row{} : from_rows[from];
  if (from == NONE) return;
  for (u32 i = threadIdx.x; i < HIDDEN_PITCH; i += THREADS) {
    residual[index * HIDDEN_PITCH + i] = from_residual[from * HIDDEN_PITCH + i];
  }
  for (u32 i = threadIdx.x; i < INNER_PITCH; i += THREADS) {
    float x = Number<FROM_TYPE>::widen(from_inner[from * INNER_PITCH + i]);
    inner[index * INNER_PITCH + i] = Input::narrow(x);
  }
}
