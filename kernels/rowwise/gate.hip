// Stores glu(gate, up) for the pairs that a BLAS product left. A thread takes eight pairs.
// Grid: (blocks of a row, rows).
#include "common/numbers.hip"

KERNEL gate(PARAMETERS) {
  hipgraph_release();
  hipgraph_wait();
  u32 first = 8 * (blockIdx.x * THREADS + threadIdx.x);
  if (first >= MLP_PITCH || !rows[blockIdx.y].length) return;
  u64 at = (u64)blockIdx.y * MLP_PITCH + first;
  Chunk held[2][Input::CHUNKS], gated[Input::CHUNKS];
  UNROLL for (int c = 0; c < 2 * Input::CHUNKS; c++) {
    held[c / Input::CHUNKS][c % Input::CHUNKS] = ((const Chunk*)(pairs + 2 * at))[c];
  }
  auto result = [&](int i) { return glu(Input::at(held[i / 4], 2 * i % 8), Input::at(held[i / 4], 2 * i % 8 + 1)); };
  UNROLL for (int i = 0; i < 8; i += 2) Input::store((Input::Stored*)gated + i, {result(i), result(i + 1)});
  UNROLL for (int c = 0; c < Input::CHUNKS; c++) ((Chunk*)(output + at))[c] = gated[c];
}
