// A whole gated delta-net, a row at a time: the convolution, the delta rule, the norm and the gate.
// Grid: (VALUE_HEADS, sequences). A block keeps its head's state in registers, loaded before the wait.
//
// With HAS_RUNS a sequence has a run of rows, and otherwise one. A team of LANES threads holds LINES
// lines of the state, each of which makes one output.
#include "delta/heads.hip"

#define LANES 8
#define TEAMS (THREADS / LANES)
#define LINES CEIL_DIV(VALUE_SIZE, TEAMS)
#define QUADS (KEY_SIZE / 4 / LANES)
static_assert(HEAD_CHANNELS < THREADS, "a thread takes each channel, and one the gates");

KERNEL delta(PARAMETERS) {
  __shared__ Quad channels[HEAD_CHANNELS / 4];
  __shared__ float outputs[VALUE_SIZE];
  __shared__ Pair shared_gates;
  hipgraph_release();
  Tile run = HAS_RUNS ? runs[blockIdx.y] : Tile{blockIdx.y, 1};
  u32 slot = requests[run.first].slot, snapshot = requests[run.first].snapshot;
  if (!run.count || slot == NONE) {
    hipgraph_wait();
    return;
  }

  u32 head = blockIdx.x, lane = threadIdx.x % LANES, channel = min(threadIdx.x, HEAD_CHANNELS - 1u);
  u32 column = column_of(head, key_head_of(first_head + head), channel), element = threadIdx.x % VALUE_SIZE;
  // If there are more teams than lines, those left over repeat some, and store nothing.
  auto line = [&](int l) { return (l * TEAMS + threadIdx.x / LANES) % VALUE_SIZE; };
  bool has_lines = TEAMS <= VALUE_SIZE || threadIdx.x < VALUE_SIZE * LANES;
  const float* stored = STATE_OF(slot, head);
  Quad state[LINES][QUADS], my_taps = ((const Quad*)taps)[column];
  UNROLL for (int l = 0; l < LINES; l++)
  UNROLL for (int q = 0; q < QUADS; q++) state[l][q] = ((const Quad*)(stored + line(l) * KEY_SIZE))[q * LANES + lane];
  stored += HISTORY_AT + channel;
  Quad window = {0, stored[0], stored[HEAD_CHANNELS], stored[2 * HEAD_CHANNELS]};
  float rate = rates[head], time_bias = time_biases[head], my_gain = gain[element];
  auto save = [&](u32 slot) {
    float* to = STATE_OF(slot, head);
    UNROLL for (int l = 0; l < LINES && has_lines; l++)
    UNROLL for (int q = 0; q < QUADS; q++) ((Quad*)(to + line(l) * KEY_SIZE))[q * LANES + lane] = state[l][q];
    to += HISTORY_AT + channel;
    if (threadIdx.x < HEAD_CHANNELS) to[0] = window.b, to[HEAD_CHANNELS] = window.c, to[2 * HEAD_CHANNELS] = window.d;
  };
  hipgraph_wait();

  for (u32 index = run.first; index < run.first + run.count; index++) {
    const float* row = sums + (u64)index * JOINED_PITCH;
    if (HAS_RUNS) snapshot = requests[index].snapshot;
    window = {window.b, window.c, window.d, row[column]};
    float output_gate = row[CHANNELS + head * VALUE_SIZE + element];
    if (threadIdx.x == THREADS - 1) {
      Gates gates = gates_of(row, head, rate, time_bias);
      shared_gates = {expf(gates.log_decay), gates.beta};
    }
    if (threadIdx.x < HEAD_CHANNELS) ((float*)channels)[channel] = convolved(my_taps, window);
    __syncthreads();

    // The key and the query are not yet of unit length. Their products are scaled instead.
    auto key = [&](int q) { return channels[KEY_SIZE / 4 + q * LANES + lane]; };
    float key_square = 0, query_square = 0, overlap = 0, recalled[LINES] = {}, read[LINES] = {};
    UNROLL for (int q = 0; q < QUADS; q++) {
      Quad k = key(q), query = channels[q * LANES + lane];
      key_square += k.dot(k), query_square += query.dot(query), overlap += k.dot(query);
      UNROLL for (int l = 0; l < LINES; l++) recalled[l] += state[l][q].dot(k), read[l] += state[l][q].dot(query);
    }
    float key_scale = unit_scale(lanes_sum<1, LANES>(key_square)), decay = shared_gates.a, written[LINES];
    float query_scale = unit_scale(lanes_sum<1, LANES>(query_square)) * QUERY_SCALE;
    overlap = lanes_sum<1, LANES>(overlap);
    UNROLL for (int l = 0; l < LINES; l++) {
      float value = ((float*)channels)[2 * KEY_SIZE + line(l)];
      written[l] = (value - lanes_sum<1, LANES>(recalled[l]) * decay * key_scale) * shared_gates.b * key_scale;
      float result = (lanes_sum<1, LANES>(read[l]) * decay + written[l] * overlap) * query_scale;
      if (lane == 0 && has_lines) outputs[line(l)] = result;
    }
    UNROLL for (int q = 0; q < QUADS; q++) {
      Quad k = key(q);
      UNROLL for (int l = 0; l < LINES; l++) {
        state[l][q] = state[l][q].times(decay), state[l][q].add(k.times(written[l]));
      }
    }
    if (index + 1 == run.first + run.count) save(slot);
    if (snapshot != NONE) save(snapshot);
    __syncthreads();

    if (threadIdx.x < CEIL_DIV(VALUE_SIZE, WAVE) * WAVE) {
      float square = 0, *mine = outputs + threadIdx.x % 32;
      UNROLL for (int i = 0; i < VALUE_SIZE; i += 32) square += mine[i] * mine[i];
      float result = outputs[element] * output_scale(lanes_sum<1, 32>(square)) * my_gain * silu(output_gate);
      if (threadIdx.x < VALUE_SIZE) output[index * OUTPUT_PITCH + head * VALUE_SIZE + element] = Input::narrow(result);
    }
  }
}
