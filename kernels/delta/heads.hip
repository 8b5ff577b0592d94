// What the kernels of a gated delta-net share (Yang, Kautz and Hatamizadeh, 2024).
//
// A row of `sums` is its queries, keys and values, which are the convolution's CHANNELS, and then the
// output's gates, and two gates for each value head. RATIO value heads read each key head.
//
// A head's state is [VALUE_SIZE][KEY_SIZE] floats, and then its *history*: the last three inputs of
// each of its own HEAD_CHANNELS. Heads that share keys each have a copy, so none waits for another.
#pragma once
#include "common/numbers.hip"
#include "common/reduce.hip"

#define KEY_CHANNELS (KEY_HEADS * KEY_SIZE)
#define CHANNELS (2 * KEY_CHANNELS + VALUE_HEADS * VALUE_SIZE)
#define HEAD_CHANNELS (2 * KEY_SIZE + VALUE_SIZE)
#define HISTORY_AT (VALUE_SIZE * KEY_SIZE)
#define STATE_LEN (HISTORY_AT + 3 * HEAD_CHANNELS)
#define STATE_OF(slot, head) (states + ((u64)(slot) * slot_heads + first_state + (head)) * STATE_LEN)
#define QUERY_SCALE rsqrtf(KEY_SIZE)

// `head` counts from the first value head of the first key head that this rank has.
INLINE u32 key_head_of(u32 head) { return IS_TILED ? head % KEY_HEADS : head / RATIO; }

// The column of one of a head's own channels.
INLINE u32 column_of(u32 head, u32 key_head, u32 channel) {
  if (channel < 2 * KEY_SIZE) return channel / KEY_SIZE * KEY_CHANNELS + key_head * KEY_SIZE + channel % KEY_SIZE;
  return 2 * KEY_CHANNELS + head * VALUE_SIZE + (channel - 2 * KEY_SIZE);
}

// The slot that gets a copy of the state after a row, or NONE. A decode row may ask in vain.
INLINE u32 snapshot_of(const RowRequest* requests, const Row* rows, u32 index) {
  u32 asked = requests[index].snapshot;
  return rows[index].length % PAGE ? NONE : asked;
}

INLINE float silu(float x) { return glu(x, 1); }
INLINE float convolved(Quad taps, Quad inputs) { return silu(taps.dot(inputs)); }
INLINE float unit_scale(float sum_of_squares) { return rsqrtf(sum_of_squares + 1e-6f); }
INLINE float output_scale(float sum_of_squares) { return rsqrtf(sum_of_squares * (1.f / VALUE_SIZE) + EPSILON); }

// How much of the state a row forgets, and how strongly it writes.
struct __attribute__((aligned(8))) Gates { float log_decay, beta; };

INLINE Gates gates_of(const float* row, u32 head, float rate, float time_bias) {
  const float* from = row + CHANNELS + VALUE_HEADS * VALUE_SIZE + head;
  float time = from[VALUE_HEADS] + time_bias, log_decay = rate * (time > 20 ? time : log1pf(expf(time)));
  // Nothing is left by then, and a chunk's sum of these stays precise. Unlike fmaxf, it keeps a NaN.
  return {log_decay < -40 ? -40 : log_decay, sigmoid(from[0])};
}
