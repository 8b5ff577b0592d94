// A whole gated delta-net, a row at a time: the convolution, the delta rule, the norm and the gate.
// Grid: (VALUE_HEADS, sequences). A block loads its head's state before the wait.
//
// With HAS_RUNS a sequence has a run of rows, and otherwise one.
#include "delta/lines.hip"

KERNEL delta(PARAMETERS) {
  __shared__ Quad channels[HEAD_CHANNELS / 4];
  __shared__ float outputs[VALUE_SIZE];
  __shared__ Pair shared_gates;
  hipgraph_release();
  Tile run = HAS_RUNS ? runs[blockIdx.y] : Tile{blockIdx.y, 1};
  u32 slot = requests[run.first].slot, snapshot = snapshot_of(requests, rows, run.first);
  if (!run.count || slot == NONE) {
    hipgraph_wait();
    return;
  }

  u32 head = blockIdx.x, channel = min(threadIdx.x, HEAD_CHANNELS - 1u);
  u32 column = column_of(head, key_head_of(first_head + head), channel), element = threadIdx.x % VALUE_SIZE;
  Lines lines;
  lines.load(STATE_OF(slot, head));
  Quad my_taps = ((const Quad*)taps)[column], window = load_history(STATE_OF(slot, head), channel);
  float rate = rates[head], time_bias = time_biases[head], my_gain = gain[element];
  auto save = [&](u32 slot) { lines.store(STATE_OF(slot, head)), store_history(STATE_OF(slot, head), window); };
  hipgraph_wait();

  for (u32 index = run.first; index < run.first + run.count; index++) {
    const float* row = sums + (u64)index * JOINED_PITCH;
    if (HAS_RUNS) snapshot = snapshot_of(requests, rows, index);
    window = {window.b, window.c, window.d, row[column]};
    float output_gate = row[CHANNELS + head * VALUE_SIZE + element];
    if (threadIdx.x == THREADS - 1) {
      Gates gates = gates_of(row, head, rate, time_bias);
      shared_gates = {expf(gates.log_decay), gates.beta};
    }
    if (threadIdx.x < HEAD_CHANNELS) ((float*)channels)[channel] = convolved(my_taps, window);
    __syncthreads();

    Factors factors = factors_of(channels, shared_gates.a, shared_gates.b);
    float written[LINES];
    lines.read(channels, factors, written, outputs);
    lines.write(channels, factors.decay, written);
    if (index + 1 == run.first + run.count) save(slot);
    if (snapshot != NONE) save(snapshot);
    __syncthreads();

    if (threadIdx.x < CEIL_DIV(VALUE_SIZE, WAVE) * WAVE) {
      float result = outputs[element] * scale_of(outputs) * my_gain * silu(output_gate);
      if (threadIdx.x < VALUE_SIZE) output[index * OUTPUT_PITCH + head * VALUE_SIZE + element] = Input::narrow(result);
    }
  }
}
