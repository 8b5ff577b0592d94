// The work on a chunk that needs no state: the convolution, and T and P. See chunks.hip.
// Grid: (KEY_HEADS, chunks). A block serves a key head and its value heads, in teams of 32 threads.
#include "delta/chunks.hip"

#define TEAMS (THREADS / 32)
#define TEAM_ROWS (PAGE / TEAMS)
static_assert(RATIO <= TEAMS, "a team solves for each value head");

KERNEL delta(PARAMETERS) {
  // Q K' and K K'. The padding spreads a wave's stores over the banks.
  __shared__ Quad products[2][PAGE][PAGE / 4 + 1];
  __shared__ Gates gates[RATIO][PAGE], summed[RATIO][PAGE];
  hipgraph_release();
  Tile chunk = chunks[blockIdx.y];
  u32 key_head = blockIdx.x, team = threadIdx.x / 32, lane = threadIdx.x % 32;
  // This wraps round for a head before the rank's first.
  auto head_of = [&](u32 r) { return (IS_TILED ? r * KEY_HEADS + key_head : key_head * RATIO + r) - first_head; };
  u32 any_head = NONE, slot = requests[chunk.first].slot;
  UNROLL for (int r = 0; r < RATIO; r++) any_head = min(any_head, head_of(r));
  u32 snapshot = snapshot_of(requests, rows, chunk.first + (lane < chunk.count ? lane : 0));
  // How many of the three rows before the chunk are in this step.
  int earlier = 0;
  UNROLL for (u32 back = 1; back <= 3; back++) {
    earlier += back <= chunk.first && requests[chunk.first - min(back, chunk.first)].slot == slot;
  }
  hipgraph_wait();
  if (!chunk.count || any_head >= VALUE_HEADS) return;
  sums += (u64)chunk.first * JOINED_PITCH;

  u32 own_head = head_of(team);
  bool has_head = team < RATIO && own_head < VALUE_HEADS;
  if (has_head) {
    const float* row = sums + min(lane, chunk.count - 1) * JOINED_PITCH;
    Gates its = gates_of(row, own_head, rates[own_head], time_biases[own_head]);
    gates[team][lane] = lane < chunk.count ? its : Gates{};
  }

  // The parts are the queries, the keys, and each head's values. A thread takes four channels of a few rows.
#pragma unroll 1
  for (u32 part = 0; part < 2 + RATIO; part++) {
    u32 head = part < 2 ? any_head : head_of(part - 2), size = part < 2 ? KEY_SIZE : VALUE_SIZE;
    if (head >= VALUE_HEADS) continue;
    u32 element = 4 * lane & size - 1, channel = min(part, 2u) * KEY_SIZE + element;
    u32 column = column_of(head, key_head, channel);
    const float* history = STATE_OF(slot, head) + HISTORY_AT + channel;
    Quad x[TEAM_ROWS + 3], my_taps[4];
    UNROLL for (int i = 0; i < TEAM_ROWS + 3; i++) {
      int row = min((int)(team * TEAM_ROWS) + i - 3, (int)chunk.count - 1);
      const float* stored = history + (row + earlier + 3) * HEAD_CHANNELS;
      x[i] = *(const Quad*)(i < 3 && row < -earlier ? stored : sums + row * JOINED_PITCH + column);
    }
    UNROLL for (int c = 0; c < 4; c++) my_taps[c] = ((const Quad*)taps)[column + c];
    UNROLL for (int i = 0; i < TEAM_ROWS; i++) {
#define CONVOLVED(c, field) convolved(my_taps[c], {x[i].field, x[i + 1].field, x[i + 2].field, x[i + 3].field})
      Quad y = {CONVOLVED(0, a), CONVOLVED(1, b), CONVOLVED(2, c), CONVOLVED(3, d)};
      if (part < 2) y = y.times(unit_scale(lanes_sum<1, KEY_SIZE / 4>(y.dot(y))));
      u32 row = team * TEAM_ROWS + i;
      auto two = [](float a, float b) -> u64 { return Half::narrow(a) | (u32)Half::narrow(b) << 16; };
      u64 four = two(y.a, y.b) | two(y.c, y.d) << 32;
      if (4 * lane >= size) continue;
      if (row < chunk.count) *(u64*)(mixed + (u64)(chunk.first + row) * CHANNELS + column) = four;
      Chunk* panel = stages + (part * KEY_PANELS + element / 64) * PANEL;
      if (part < 2) ((u64*)(panel + swizzled(row, element / 8 % 8)))[lane % 2] = row < chunk.count ? four : 0;
    }
  }
  __syncthreads();

  if (has_head) {
    float sum = 0;
    UNROLL for (int i = 0; i < PAGE; i++) sum += i <= lane ? gates[team][i].log_decay : 0;
    summed[team][lane] = {sum, gates[team][lane].beta};
  }
  // Each of the two products has three tiles on and below the diagonal.
  for (u32 tile = threadIdx.x / WAVE; tile < 6; tile += THREADS / WAVE) {
    u32 part = tile / 3, down = tile % 3 > 0, across = tile % 3 > 1;
    Sums product[1] = {};
    UNROLL for (int k = 0; k < KEY_STEPS; k++) {
      Operand left = load_left(stages + (part * KEY_PANELS + k / 4) * PANEL + 128 * down, k % 4);
      multiply_tile(product[0], left, load_right<false>(stages + (KEY_PANELS + k / 4) * PANEL, across, k % 4));
    }
    finish_products(product);
    UNROLL for (int i = 0; i < SUMS; i++) {
      ((float*)products[part][16 * down + tile_row(row_of(i))])[16 * across + tile_column(i)] = product[0][i];
    }
  }
  __syncthreads();

  // A lane makes one column of the inverse, by forward substitution.
  if (!has_head) return;
  Solved* to = (Solved*)solved + (u64)chunk.first * VALUE_HEADS + own_head;
  Gates mine = summed[team][lane];
  Pair decays = {__expf(mine.log_decay), __expf(summed[team][PAGE - 1].log_decay - mine.log_decay)};
  if (lane < chunk.count) to[lane * VALUE_HEADS].decays = decays, to[lane * VALUE_HEADS].snapshot = snapshot;
  float inverse[PAGE];
  UNROLL for (int i = 0; i < PAGE; i++) {
    float sum[2] = {};
    UNROLL for (int m = 0; m < i; m++) sum[m % 2] += ((float*)products[1][i])[m] * inverse[m];
    Gates its = summed[team][i];
    inverse[i] = i == lane ? 1 : -its.beta * (sum[0] + sum[1]);
    if (i >= chunk.count) continue;
    float decay = __expf(its.log_decay - mine.log_decay);
    to[i * VALUE_HEADS].t[lane] = Half::narrow(lane <= i ? inverse[i] * decay * mine.beta : 0);
    to[i * VALUE_HEADS].p[lane] = Half::narrow(lane <= i ? ((float*)products[0][i])[lane] * decay : 0);
  }
}
