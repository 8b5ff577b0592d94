// Makes the input of a draft head: a token's embedding and the hidden state before it, each
// normalised, side by side. It then zeroes the residual, for the head's own. Grid: one block a row.
//
// The hidden state is the residual under a last norm. When the head follows the model's rows, that is
// the model's residual, and a sequence's last accepted row is `kept`. A round's first draft reads what
// was kept, and each later draft the residual that the head left.
#include "common/numbers.hip"
#include "common/reduce.hip"

KERNEL join(PARAMETERS) {
  __shared__ float shared[THREADS / WAVE];
  hipgraph_release();
  Row row = rows[blockIdx.x];
  Sequence sequence = sequences[row.slot];
  hipgraph_wait();
  if (!row.length) return;
  embedded += blockIdx.x * HIDDEN_PITCH, residual += blockIdx.x * HIDDEN_PITCH;
  kept += row.slot * HIDDEN_PITCH, output += blockIdx.x * JOINED_PITCH;
  bool is_later = head_gain && sequence.drafted, keeps = !head_gain && row.length == sequence.position;
  const float *from = head_gain && !is_later ? kept : residual, *gain = is_later ? head_gain : model_gain;

  constexpr int EACH = CEIL_DIV(HIDDEN, THREADS);
  float left[EACH], right[EACH], left_squares = 0, raw_squares = 0, right_squares = 0;
  UNROLL for (int i = 0; i < EACH; i++) {
    u32 at = i * THREADS + threadIdx.x;
    if (at >= HIDDEN) continue;
    float token = embedded[at], raw = from[at], gained = raw * gain[at];
    left_squares += token * token, raw_squares += raw * raw, right_squares += gained * gained;
    left[i] = token * embedding_gain[at], right[i] = gained * hidden_gain[at];
    if (keeps) kept[at] = raw;
    residual[at] = 0;
  }
  float left_scale = norm_scale(block_reduce<false>(left_squares, shared));
  float right_scale = norm_scale(block_reduce<false>(raw_squares, shared));
  right_scale *= norm_scale(block_reduce<false>(right_squares, shared) * right_scale * right_scale);
  UNROLL for (int i = 0; i < EACH; i++) {
    u32 at = i * THREADS + threadIdx.x;
    if (at >= HIDDEN) continue;
    output[at] = Input::narrow(left[i] * left_scale), output[HIDDEN + at] = Input::narrow(right[i] * right_scale);
  }
}
