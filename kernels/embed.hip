// Starts a step. Grid: one block a row. Reads one row of the embedding table.
//
// Writes the row's description, its rotary cosines and sines, the residual, and what the first
// product needs for its norm (see epilogue.hip).

// What the host asks of a row. A position of NONE takes token and position from the sequence.
struct Request { u32 slot, position, token; };
#define NONE 0xffffffffu

KERNEL embed(const Request* requests, const Sequence* sequences, const Weight::Stored* table, const float* gain,
             const float* frequencies, Row* rows, Pair* turns, float* residual, Input::Stored* input, float* squares) {
  __shared__ float shared[THREADS / WAVE];
  u32 index = blockIdx.x;
  Request request = requests[index];
  bool live = request.slot != NONE;
  // The rows of a prompt are consecutive positions of one sequence.
  Row row = {request.slot, request.position, request.position + 1, request.position - index};
  if (!live) {
    row = {};
  } else if (request.position == NONE) {
    Sequence sequence = sequences[request.slot];
    request.token = sequence.token;
    row = {request.slot, sequence.position, sequence.position + 1, sequence.position};
  }
  if (threadIdx.x == 0) rows[index] = row;

  float sum = 0;
#pragma unroll 4
  for (u32 i = 2 * threadIdx.x; i < HIDDEN_PITCH; i += 2 * THREADS) {
    const Weight::Stored* from = table + (u64)request.token * HIDDEN_PITCH + i;
    Pair x = live ? Pair{Weight::widen(from[0]), Weight::widen(from[1])} : Pair{};
    *(Pair*)(residual + index * HIDDEN_PITCH + i) = x;
    Input::store(input + index * HIDDEN_PITCH + i, {x.a * gain[i], x.b * gain[i + 1]});
    sum += x.a * x.a + x.b * x.b;
  }
  for (u32 i = threadIdx.x; i < HEAD_SIZE / 2; i += THREADS) {
    float angle = row.position * frequencies[i];
    turns[index * (HEAD_SIZE / 2) + i] = {cosf(angle), sinf(angle)};
  }
  sum = block_reduce<false>(sum, shared);
  for (u32 i = threadIdx.x; i < PARTS; i += THREADS) squares[index * PARTS + i] = i ? 0 : sum;
}
