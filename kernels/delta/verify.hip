// As recurrent.hip, for the rows of a round. It stores no state. See journal.hip.
// Grid: (VALUE_HEADS, sequences). Only the delta rule goes row by row, and that needs no barrier.
#include "delta/journal.hip"

static_assert(32 * MOST_ROWS <= THREADS, "32 threads normalise each row");

KERNEL delta(PARAMETERS) {
  // Each row's channels, and then the gates of its outputs.
  __shared__ Quad channels[MOST_ROWS][(HEAD_CHANNELS + VALUE_SIZE) / 4];
  __shared__ float outputs[MOST_ROWS][VALUE_SIZE];
  __shared__ Factors factors[MOST_ROWS];
  hipgraph_release();
  Tile run = runs[blockIdx.y];
  u32 slot = requests[run.first].slot;
  if (!run.count || slot == NONE) {
    hipgraph_wait();
    return;
  }

  u32 head = blockIdx.x, key_head = key_head_of(first_head + head);
  u32 channel = min(threadIdx.x, HEAD_CHANNELS - 1u), element = (threadIdx.x - HEAD_CHANNELS) % VALUE_SIZE;
  u32 column = column_of(head, key_head, channel);
  Lines lines;
  lines.load(STATE_OF(slot, head));
  Quad my_taps = ((const Quad*)taps)[column], window = load_history(STATE_OF(slot, head), channel);
  float rate = rates[head], time_bias = time_biases[head], my_gain = gain[element];
  bool is_gate = threadIdx.x >= HEAD_CHANNELS;
  if (is_gate) column = CHANNELS + head * VALUE_SIZE + element;
  // Of the heads that share a query and a key, the first notes them.
  bool is_first = IS_TILED ? head < KEY_HEADS : head == 0 || (first_head + head) % RATIO == 0;
  bool notes_input = !is_gate && (is_first || channel >= 2 * KEY_SIZE), notes_key = is_first && channel / KEY_SIZE == 1;
  float* entries = ENTRY_OF(run.first, first_state / VALUE_HEADS);
  sums += (u64)run.first * JOINED_PITCH;
  hipgraph_wait();

  float inputs[MOST_ROWS];
  UNROLL for (u32 row = 0; row < MOST_ROWS; row++) inputs[row] = row < run.count ? sums[row * JOINED_PITCH + column] : 0;
  // A team finds each row's factors.
  u32 team_row = min(threadIdx.x / LANES, run.count - 1);
  bool has_factors = threadIdx.x / WAVE * WAVE < run.count * LANES;
  Gates gates = has_factors ? gates_of(sums + team_row * JOINED_PITCH, head, rate, time_bias) : Gates{};
  UNROLL for (u32 row = 0; row < MOST_ROWS; row++) {
    if (row >= run.count) break;
    window = {window.b, window.c, window.d, inputs[row]};
    float result = silu(is_gate ? inputs[row] : my_taps.dot(window));
    if (threadIdx.x < HEAD_CHANNELS + VALUE_SIZE) ((float*)channels[row])[threadIdx.x] = is_gate ? result * my_gain : result;
    if (notes_input) entries[row * ENTRY_PITCH + column] = inputs[row];
    if (notes_key) entries[row * ENTRY_PITCH + UPDATES_AT + column] = result;
  }
  __syncthreads();

  if (has_factors) {
    Factors its = factors_of(channels[team_row], expf(gates.log_decay), gates.beta);
    if (threadIdx.x == team_row * LANES) factors[team_row] = its, entries[team_row * ENTRY_PITCH + DECAYS_AT + head] = its.decay;
  }
  __syncthreads();

  float* noted = entries + UPDATES_AT + column_of(head, key_head, 2 * KEY_SIZE);
  for (u32 row = 0;; row++, noted += ENTRY_PITCH) {
    float written[LINES];
    lines.read(channels[row], factors[row], written, outputs[row]);
    UNROLL for (int l = 0; l < LINES && leads_team(); l++) noted[line_of(l)] = written[l];
    if (row + 1 == run.count) break;
    lines.write(channels[row], factors[row].decay, written);
  }
  __syncthreads();

  u32 row = min(threadIdx.x / 32, run.count - 1);
  float scale = scale_of(outputs[row]);
  UNROLL for (u32 i = 0; i < VALUE_SIZE && row == threadIdx.x / 32; i += 32) {
    u32 at = i + threadIdx.x % 32;
    float result = outputs[row][at] * scale * ((float*)channels[row])[HEAD_CHANNELS + at];
    output[(run.first + row) * OUTPUT_PITCH + head * VALUE_SIZE + at] = Input::narrow(result);
  }
}
