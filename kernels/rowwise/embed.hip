// Starts a step. Grid: one block a row. Reads one row of the embedding table.
//
// Writes the row's cosines and sines for each rope, and the residual. For each group of layers, it
// describes the row and enters its page in its sequence's page table. Unless PARTS is 0, it also
// writes what a fused product needs for its norm (see linear/epilogue.hip).
//
// A rank holds VOCAB_SHARE rows of the table, from `first_token`. Any other token gives it zeros.
#include "common/numbers.hip"
#include "common/reduce.hip"
#if QUANTIZED
#include "common/packed.hip"
#endif

KERNEL embed(PARAMETERS) {
  __shared__ float shared[THREADS / WAVE];
  u32 index = blockIdx.x, settled = 0;
  Tile run = runs ? runs[index] : Tile{index, 1};
  RowRequest request = requests[run.first];
  bool live = run.count && request.slot != NONE, is_decode = request.position == NONE;
  u32 entry = is_decode ? request.token : request.position / PAGE;
  if (!live) {
    request.position = 0;
  } else if (is_decode) {
    Sequence sequence = sequences[request.slot];
    request.token = sequence.token;
    settled = repeats ? sequence.start : sequence.position + (runs ? sequence.drafted - lead : 0);
    request.position = settled + request.ahead;
  }
  if (live && text) request.token = text[(u64)request.slot * text_pitch + request.position + lead];
  UNROLL for (int group = 0; group < CACHE_GROUPS && threadIdx.x == 0; group++) {
    Row row = {};
    if (live) {
      u32* table = tables + (u64)request.slot * table_pitch + group * (table_pitch / CACHE_GROUPS);
      u32 page = request.pages[group], offset = request.position % PAGE;
      if (is_decode || offset == 0) table[entry] = page;
      if (entry != request.position / PAGE) page = table[request.position / PAGE];
      row = {request.slot, request.position + 1, page * PAGE + offset, settled};
    }
    rows[group * GROUP_ROWS + index] = row;
  }

  u32 line = request.token - first_token;
  bool held = live && line < VOCAB_SHARE;
  float sum = 0;
  auto store = [&](u32 i, Pair x) {
    x = {x.a * EMBEDDING_SCALE, x.b * EMBEDDING_SCALE};
    *(Pair*)(residual + index * HIDDEN_PITCH + i) = x;
    if (PARTS) Input::store(input + index * HIDDEN_PITCH + i, {x.a * gain[i] / HEADROOM, x.b * gain[i + 1] / HEADROOM});
    sum += fmaf(x.b, x.b, x.a * x.a);
  };
#if QUANTIZED
  // A thread takes one group of an item.
  for (u32 i = 8 * threadIdx.x; i < HIDDEN_PITCH; i += 8 * THREADS) {
    Chunk x = {};
    if (held) {
      ItemReader reader;
      reader.fetch(embedding, HIDDEN_PITCH / SPAN, i / SPAN, line);
      UNROLL for (int group = 0; group < 4; group++) {
        if (group == i / 32 % 4) x = reader.unpack(line, group);
      }
    }
    UNROLL for (int k = 0; k < 8; k += 2) store(i + k, {Weight::at(&x, k), Weight::at(&x, k + 1)});
  }
#else
#pragma unroll 4
  for (u32 i = 2 * threadIdx.x; i < HIDDEN_PITCH; i += 2 * THREADS) {
    const Weight::Stored* from = embedding + (u64)line * HIDDEN_PITCH + i;
    store(i, held ? Pair{Weight::widen(from[0]), Weight::widen(from[1])} : Pair{});
  }
#endif
  for (u32 i = threadIdx.x; i < ROPE_PAIRS; i += THREADS) {
    float angle = request.position * frequencies[i];
    rope[index * ROPE_PAIRS + i] = {cosf(angle), sinf(angle)};
  }
#if PARTS
  sum = block_reduce<false>(sum, shared);
  for (u32 i = threadIdx.x; i < PARTS; i += THREADS) squares[index * PARTS + i] = i ? 0 : sum;
#endif
}
