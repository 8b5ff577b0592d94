// Normalises each head of what scan.hip left, and gates it. A thread takes eight values.
// Grid: (blocks of a row, rows).
#include "delta/heads.hip"

KERNEL delta(PARAMETERS) {
  hipgraph_release();
  u32 first = 8 * (blockIdx.x * THREADS + threadIdx.x), at = first % (VALUE_HEADS * VALUE_SIZE);
  bool live = rows[blockIdx.y].length;
  Chunk gains[2] = {((const Chunk*)(gain + at % VALUE_SIZE))[0], ((const Chunk*)(gain + at % VALUE_SIZE))[1]};
  hipgraph_wait();
  if (!live) return;
  Chunk held = *(const Chunk*)(mixed + (u64)blockIdx.y * CHANNELS + 2 * KEY_CHANNELS + at), gated[Input::CHUNKS];
  const Chunk* from = (const Chunk*)(sums + (u64)blockIdx.y * JOINED_PITCH + CHANNELS + at);
  Chunk gates[2] = {from[0], from[1]};
  auto value = [&](int i) { return Number<UNIT_TYPE>::at(&held, i) * QUERY_SCALE; };
  float square = 0;
  UNROLL for (int i = 0; i < 8; i++) square += value(i) * value(i);
  float scale = output_scale(lanes_sum<1, VALUE_SIZE / 8>(square));
  auto result = [&](int i) { return value(i) * scale * Number<F32>::at(gains, i) * silu(Number<F32>::at(gates, i)); };
  UNROLL for (int i = 0; i < 8; i += 2) Input::store((Input::Stored*)gated + i, {result(i), result(i + 1)});
  UNROLL for (int c = 0; c < Input::CHUNKS && first == at; c++) {
    ((Chunk*)(output + (u64)blockIdx.y * OUTPUT_PITCH + at))[c] = gated[c];
  }
}
