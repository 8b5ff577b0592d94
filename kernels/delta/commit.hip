// Takes the states of all layers past the rows that a round accepted. See journal.hip.
// Grid: (the heads of a slot, sequences).
#include "delta/journal.hip"

static_assert(MOST_ROWS <= PAGE, "a run ends one page at most");

KERNEL delta(PARAMETERS) {
  // Each row's channels, with its decay in place of the query, and what is written in place of the value.
  __shared__ Quad updates[MOST_ROWS][HEAD_CHANNELS / 4];
  hipgraph_release();
  Tile run = runs[blockIdx.y];
  u32 slot = requests[run.first].slot;
  if (!run.count || slot == NONE) {
    hipgraph_wait();
    return;
  }

  u32 head = blockIdx.x % VALUE_HEADS, channel = min(threadIdx.x, HEAD_CHANNELS - 1u);
  u32 column = column_of(head, key_head_of(first_head + head), channel);
  float* state = STATE_OF(slot, blockIdx.x);
  const float* entries = ENTRY_OF(run.first, blockIdx.x / VALUE_HEADS);
  Lines lines;
  lines.load(state);
  hipgraph_wait();

  u32 start = sequences[slot].start, count = min(max(sequences[slot].position - start, 1u), run.count);
  u32 to_page_end = PAGE - start % PAGE;
  u32 snapshot = to_page_end <= count ? requests[run.first + to_page_end - 1].snapshot : NONE;
  if (threadIdx.x < HEAD_CHANNELS) {
    auto history_after = [&](int done) -> Quad {
      auto input = [&](int row) {
        return *(row < 0 ? state + HISTORY_AT + (row + 3) * HEAD_CHANNELS + channel : entries + row * ENTRY_PITCH + column);
      };
      return {0, input(done - 3), input(done - 2), input(done - 1)};
    };
    Quad history = history_after(count);
    const float* noted = entries + (channel < KEY_SIZE ? DECAYS_AT + head : UPDATES_AT + column);
    UNROLL for (u32 row = 0; row < MOST_ROWS; row++) {
      // Where loads end in order, the last row is read again, so that no branch lies between them.
      ((float*)updates[row])[channel] = ENDS_IN_ORDER ? noted[min(row, count - 1) * ENTRY_PITCH]
                                        : row < count ? noted[row * ENTRY_PITCH] : 0;
    }
    if (snapshot != NONE) store_history(STATE_OF(snapshot, blockIdx.x), history_after(to_page_end));
    store_history(state, history);
  }
  __syncthreads();

  for (u32 row = 0; row < count; row++) {
    float written[LINES];
    UNROLL for (int l = 0; l < LINES; l++) written[l] = ((float*)updates[row])[2 * KEY_SIZE + line_of(l)];
    lines.write(updates[row], updates[row][0].a, written);
    if (snapshot != NONE && row + 1 == to_page_end) lines.store(STATE_OF(snapshot, blockIdx.x));
  }
  lines.store(state);
}
